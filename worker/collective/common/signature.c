#include "worker/collective/common/signature.h"

#include "base/memory.h"

#include <inttypes.h>
#include <string.h>

void signature_make(struct signature *signature, const struct operation *operation)
{
    *signature = (struct signature){operation->count, operation->sequence_number, (int16_t)operation->kind,
                                    (int16_t)operation->type, .root = operation->root};
    if (operation->purpose)
        memcpy(signature->purpose, operation->purpose,
               strnlen(operation->purpose, sizeof signature->purpose - 1));
}

static void describe(const struct signature *signature, int rank, struct text *out)
{
    static const char *const kinds[] = {"a reduce-scatter", "an all-gather", "an all-reduce", "a broadcast",
                                        "a reduce"};
    const char *items = signature->type == ITEM_BYTE    ? "bytes"
                        : signature->type == ITEM_HALF  ? "16-bit floats"
                        : signature->type == ITEM_FLOAT ? "floats"
                                                        : "doubles";

    text_printf(out, "rank %d is in %s", rank, signature->purpose);
    if (signature->kind == OPERATION_EXCHANGE) {
        text_printf(out, "a send or a receive");
        return;
    }
    text_printf(out, "%s%s of %" PRIu64 " %s", *signature->purpose ? " (" : "",
                kinds[(size_t)signature->kind % COUNT_OF(kinds)], signature->count, items);
    if (signature->kind == OPERATION_BROADCAST)
        text_printf(out, " from rank %d", signature->root);
    if (signature->kind == OPERATION_REDUCE)
        text_printf(out, " to rank %d", signature->root);
    text_printf(out, "%s", *signature->purpose ? ")" : "");
}

/* Either rank may report first, so both word the error the same. */
enum status signature_check(const struct signature *ours, int rank, const struct signature *theirs, int peer,
                            struct error *err)
{
    if (memcmp(ours, theirs, sizeof *ours) == 0)
        return STATUS_OK;
    if (peer < rank)
        return signature_check(theirs, peer, ours, rank, err);

    struct text both = {0};
    describe(ours, rank, &both);
    text_printf(&both, ", but ");
    describe(theirs, peer, &both);
    if (ours->sequence_number != theirs->sequence_number && strcmp(ours->purpose, theirs->purpose) == 0)
        text_printf(&both, ", in %s call",
                    theirs->sequence_number > ours->sequence_number ? "a later" : "an earlier");
    error_format(err,
                 "the workers disagree about a collective: %s; all must make the same calls, in one order",
                 both.data);
    text_free(&both);
    return STATUS_UNANIMOUS;
}

enum status p2p_op_check(const struct p2p_op *receive, int rank, size_t bytes_sent, struct error *err)
{
    if (receive->bytes == bytes_sent)
        return STATUS_OK;
    return error_set(err, STATUS_FAILED, "rank %d expects %zu bytes, but rank %d sends %zu", rank,
                     receive->bytes, receive->peer, bytes_sent);
}

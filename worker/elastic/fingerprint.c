#include "worker/elastic/fingerprint.h"

#include "rpc/proto/message.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

enum { MAX_DIFFERENCES = 4 };

/* Two lists are nearly always in the same order, so the search begins at `hint`. */
static const char *value_of(struct fingerprint_items list, const char *name, size_t hint)
{
    for (size_t i = 0; i < list.count; i++)
        if (strcmp(list.items[(hint + i) % list.count]->name, name) == 0)
            return list.items[(hint + i) % list.count]->value;
    return NULL;
}

bool fingerprint_compare(struct fingerprint_items ours, struct fingerprint_items theirs, const char *there,
                         struct text *out)
{
    size_t differences = 0;
    for (size_t i = 0; i < theirs.count && differences < MAX_DIFFERENCES; i++) {
        const FingerprintItem *item = theirs.items[i];
        const char *value = value_of(ours, item->name, i);
        if (!value || strcmp(value, item->value) != 0)
            text_printf(out, "%s%s is %s here, but %s %s", differences++ ? "; " : "", item->name,
                        value ? value : "absent", item->value, there);
    }
    return differences == 0;
}

uint64_t fingerprint_digest(const Fingerprint *fingerprint)
{
    struct text packed = {0};
    message_pack(fingerprint, &packed);
    uint64_t digest = XXH3_64bits(packed.data, packed.length) | 1;
    text_free(&packed);
    return digest;
}

/* The ranks of one node are adjacent. */
static size_t count_nodes_with(const Members *members, const RankAssignment *assignment, uint64_t digest)
{
    size_t count = 0;
    for (size_t rank = 0, counted = SIZE_MAX; rank < assignment->n_nodes; rank++) {
        if (members->endpoints[rank]->fingerprint == digest && assignment->nodes[rank] != counted) {
            counted = assignment->nodes[rank];
            count++;
        }
    }
    return count;
}

size_t fingerprint_find_reference(const Members *members, const RankAssignment *assignment, bool *is_certain)
{
    size_t best = 0, most = 0;
    for (size_t rank = 0; rank < assignment->n_nodes; rank++) {
        uint64_t digest = members->endpoints[rank]->fingerprint;
        size_t count =
            digest == members->fingerprint ? SIZE_MAX : count_nodes_with(members, assignment, digest);
        if (count > most) {
            best = rank;
            most = count;
            *is_certain = true;
        } else if (count == most && digest != members->endpoints[best]->fingerprint) {
            *is_certain = false;
        }
    }
    return *is_certain ? best : 0;
}

enum status fingerprint_check_peer(const Fingerprint *ours, const Fingerprint *theirs, size_t their_rank,
                                   struct error *err)
{
    struct text differences = {0};
    char *there = string_format("on rank %zu", their_rank);
    bool are_same =
        fingerprint_compare(fingerprint_stored(ours), fingerprint_stored(theirs), there, &differences) &&
        fingerprint_compare(fingerprint_transient(ours), fingerprint_transient(theirs), there, &differences);
    enum status status = are_same
                             ? STATUS_OK
                             : error_set(err, STATUS_INVALID, "the workers have not loaded the same job: %s",
                                         differences.data);
    text_free(&differences);
    free(there);
    return status;
}

#include "worker/elastic/recovery.h"

#include "rpc/proto/message.h"
#include "worker/elastic/fingerprint.h"

static enum status take_header(const struct recovery *recovery, const struct text *packed, size_t root,
                               struct error *err)
{
    RecoveryHeader *header = message_unpack(&recovery_header__descriptor, message_bytes(packed));
    enum status status =
        header && header->fingerprint
            ? fingerprint_check_peer(recovery->client->fingerprint, header->fingerprint, root, err)
            : error_set(err, STATUS_FAILED, "rank %zu runs another release of troupe", root);
    if (status == STATUS_OK) {
        recovery->progress->votes = header->votes;
        recovery->progress->boundary = header->boundary;
    }
    message_free(header);
    return status;
}

enum status recovery_begin(const struct recovery *recovery, size_t root, struct error *err)
{
    const struct process_group *everyone = &recovery->rendezvous->everyone;
    RecoveryHeader header = RECOVERY_HEADER__INIT;
    header.fingerprint = (Fingerprint *)recovery->client->fingerprint;
    header.votes = recovery->progress->votes;
    header.boundary = recovery->progress->boundary;
    struct text packed = {0};
    if (everyone->rank == root)
        message_pack(&header, &packed);

    enum status status = process_group_broadcast(everyone, root, &packed, "a regroup", err);
    if (status == STATUS_OK && everyone->rank != root)
        status = take_header(recovery, &packed, root, err);
    text_free(&packed);
    return status;
}

enum status recovery_add_replica(const struct recovery *recovery, const struct replica *old,
                                 struct replica **out, struct error *err)
{
    struct rendezvous *rendezvous = recovery->rendezvous;
    *out = replicas_add(recovery->replicas, rendezvous_take_stayers(rendezvous), recovery->client->sharding,
                        rendezvous->partition.nodes, rendezvous->device);
    return replicas_allocate(recovery->replicas, *out, old, err);
}

enum status recovery_confirm(const struct process_group *group, struct device *device, struct error *err)
{
    enum status status = device->ops->download(device, NULL, NULL, 0, err);
    return status == STATUS_OK ? collective_fence(group->collective, "a regroup", err) : status;
}

/* Forming a generation: the workers find out what state they have between them, and carry it over to their
 * new stations, or else start again from a checkpoint. Any of it may be cut short by a further failure, so
 * nothing old is given up until all have the new. */
#pragma once

#include "worker/train/trainer.h"

struct muster {
    struct trainer *trainer;
    const Members *roster;
    size_t rank;              /* in the roster, where leavers come last */
    struct collective *group; /* of all in the roster */
    struct station *station;  /* of the new generation, not yet open. A leaver's has only its plan. */
    bool is_leaver;
};

/* The generation whose shards are carried over, as every worker works it out from the roster. */
struct inheritance {
    struct plan plan;
    uint64_t generation;
    size_t *ranks; /* by old rank: the rank in the roster, or SIZE_MAX if it is gone */
};

/* regroup.c. Takes the station. */
enum status regroup(const struct muster *muster, struct error *err);

/* Appends what this worker has kept. The caller calls message_free. */
void trainer_describe(const struct trainer *trainer, Endpoint *endpoint);

/* Makes the muster's station the trainer's, and keeps the one before among the formers. */
void muster_move_in(const struct muster *muster);
void trainer_drop_formers(struct trainer *trainer);

/* All get `root`'s message, and call message_free on *out. */
enum status muster_share(const struct muster *muster, size_t root, const void *message,
                         const ProtobufCMessageDescriptor *descriptor, void *out, struct error *err);

/* Refuses to train beside a worker that has loaded something else. */
enum status muster_compare(const struct muster *muster, const Course *theirs, size_t their_rank,
                           struct error *err);

/* shards.c */

/* Whether the post's shards are those of the donor's step, or will be once that step's update is applied. */
bool post_is_usable(const HeldShards *post, const Endpoint *holder, const Endpoint *donor);

/* False if every copy of some shard is gone. Otherwise the caller calls inheritance_free. */
bool inheritance_find(const struct muster *muster, const Endpoint *donor, struct inheritance *out);
void inheritance_free(struct inheritance *inheritance);

/* `old` is this worker's station of that generation, if it has one. */
enum status shards_move(const struct muster *muster, const struct inheritance *inheritance,
                        const struct station *old, struct error *err);

/* restore.c: from the newest whole checkpoint, or the start. */
enum status restore(const struct muster *muster, struct error *err);

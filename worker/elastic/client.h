/* What a training loop gives the elastic engine: the shape of its state, and the calls by which the engine
 * reaches the state that the loop keeps itself. The engine moves and stores that state without reading it.
 *
 * The calls come on the training thread, from inside the engine's functions. */
#pragma once

#include "rpc/proto/elastic.pb-c.h"
#include "worker/checkpoint/checkpoint.h"
#include "worker/collective/process_group.h"
#include "worker/elastic/block.h"
#include "worker/zero/partition.h"

/* For a client whose attempts do change its replicated state, by calling hooks. It numbers the calls alike on
 * all workers, and skips those that are done when it makes an attempt again. A call that a failure cut short
 * must be made again by all, so the engine sets those who completed it back to the state of one who did not.
 */
struct call_count {
    uint64_t done;
    bool was_cut_short; /* the call after those */
};

struct elastic_client {
    const struct sharding *sharding;
    const Fingerprint *fingerprint;
    const struct call_count *calls; /* may be NULL */
    bool cannot_reset; /* past its first boundary, so a rollback is STATUS_REJOIN even in elastic_join */
    void *context;

    /* Replicated state, such as the position in the data. A survivor appends it at a boundary, and a newcomer
     * loads it once it has its parameters and its shards. A worker may be given it more than once. Its large
     * parts may go in `files`, which `load` may take. */
    enum status (*save)(void *context, struct text *out, struct state_files *files, struct error *err);
    enum status (*load)(void *context, const struct text *saved, struct state_files *files,
                        struct error *err);

    /* At the start of a job, and when it rolls back. `reset` drops what is left of training so far, while the
     * old parameters can still be read. `restore` then gets the newest checkpoint that all workers can read,
     * or a closed one. It may open another in its place, and takes its replicated state from it. With no
     * checkpoint, the weights come from `first_weights`, or with STATE_IN_BLOCKS from rank 0's memory. */
    enum status (*reset)(void *context, struct error *err);
    enum status (*restore)(void *context, const struct process_group *group, const Members *members,
                           struct checkpoint *checkpoint, struct error *err);
    void (*first_weights)(void *context, size_t tensor, struct range elements, float *out);

    /* On rank 0, once every worker has its state: fills in the step, `next_record` and `data`, which the
     * engine frees. */
    void (*describe)(void *context, GroupReady *ready);

    /* As a generation begins: frees what only its passes need, since the next comes after the new replica.
     * May be NULL. */
    void (*free_activations)(void *context);

    struct block_ops blocks; /* with STATE_IN_BLOCKS */
};

/* One worker's training state, and the parts of the loop that share it. Training thread only, but for
 * `stop_request`. */
#pragma once

#include "worker/checkpoint/writer.h"
#include "worker/train/course.h"
#include "worker/train/profile.h"
#include "worker/train/station.h"
#include "worker/train/wishes.h"

#include <troupe/callback.h>

#include <stdatomic.h>

/* The callbacks' side of the loop. */
struct hooks {
    troupe_trainer handle;
    struct call_result call_result;
    struct wishes wishes;

    /* Calls are numbered alike on all workers. One that is done is not made again when its stage is repeated.
     */
    uint64_t call, done;
    bool was_cut_short; /* a peer was lost inside the call after `done` */
    uint64_t logged;    /* the tick up to which on_log has had the figures */
    bool are_set_up;    /* setup has fired, and teardown has not */

    /* The call under way. */
    const struct plugin *plugin;
    int hook;
    enum { COMPANY_ALL, COMPANY_CATCHING_UP, COMPANY_NONE } company;
    struct text saved;
};

/* What the workers act on together, at their next vote. Any thread may set these. */
struct stop_request {
    atomic_bool pause, interrupt;
};

struct trainer {
    struct workload workload;
    struct device *device;
    struct actor *actor;
    struct stop_request stop_request;

    struct station *station; /* NULL until the first group has formed */
    Course *course;
    Course *own;              /* a course at the start, with the facts as this worker found them */
    struct station **formers; /* of earlier generations, until everyone has the shards of a later one */
    size_t former_count;
    bool is_pausing, is_interrupted; /* as the latest vote had it */

    struct param_group *param_groups; /* of the guest's groups, for the step under way */
    struct hooks hooks;
    struct writer writer;
    struct profile profile;
};

/* The step under way, or else the last one taken. */
static inline int64_t trainer_step_number(const struct trainer *trainer)
{
    return trainer->course->state->step + (trainer->course->stage == STAGE_STEP);
}

/* loop.c */

/* Runs stages to the end of the job. A pause, like a lost peer, is STATUS_BROKEN. */
enum status trainer_fit(struct trainer *trainer, struct error *err);

/* Ends the stage under way. It follows the stage's last collective, with nothing between that can fail. */
void trainer_complete_stage(struct trainer *trainer);

/* The hook of a stage that fires just one; otherwise -1. */
int stage_hook(enum stage stage);

/* agreement.c. The first three are collective. */
enum status trainer_vote(struct trainer *trainer, struct error *err);
enum status trainer_hear_wishes(struct trainer *trainer, int hook, struct wishes *out, struct error *err);
enum status trainer_agree(struct trainer *trainer, int hook, struct error *err); /* hears and grants them */
void trainer_record(struct trainer *trainer, Record *record);

/* Publishes again the records that the scheduler may lack. */
void trainer_replay(struct trainer *trainer);

/* step.c and validate.c: the stages of those names. */
enum status trainer_step(struct trainer *trainer, struct error *err);
enum status trainer_end_batch(struct trainer *trainer, struct error *err);
enum status trainer_validate(struct trainer *trainer, struct error *err);

/* Applies the course's latest update to what the station holds. */
void station_update(struct station *station, const Course *course);

/* weights.c. With no checkpoint, the weights are the job's first. */
enum status weights_load(struct station *station, const struct checkpoint *checkpoint, struct error *err);
enum status weights_send(struct trainer *trainer, const char *name, struct error *err); /* the parameters */
enum status weights_send_final(struct trainer *trainer, struct error *err); /* the masters; collective */
void weights_send_companions(struct trainer *trainer); /* what is needed beside them, to use them */

/* snapshot.c: starts writing a checkpoint of where the course stands. */
enum status trainer_checkpoint(struct trainer *trainer, struct error *err);

/* scene.c: which trainer a guest sees. */
void scene_attach(const struct trainer *trainer);

/* services.c */
void hooks_open(struct hooks *hooks);

/* callbacks.c. `hook` is a TROUPE_ID_. */
bool callbacks_have(const struct trainer *trainer, int hook);
enum status callback_fire(struct trainer *trainer, size_t index, int hook, struct error *err);
enum status callbacks_fire(struct trainer *trainer, int hook, struct error *err);

/* These calls have no number, and so are always made. */
enum status callback_fire_unnumbered(struct trainer *trainer, size_t index, int hook, struct error *err);
enum status callbacks_log(struct trainer *trainer, struct error *err);
enum status callbacks_save(struct trainer *trainer, struct error *err); /* into the course's state */

/* If they are set up: on_exception unless `message` is NULL, then teardown. Their failures are only printed.
 */
void callbacks_abandon(struct trainer *trainer, const char *message);

/* What the core's files share. */
#pragma once

#include "scheduler/core/core.h"

/* What one call of core_step works on. */
struct step {
    struct core *core;
    int64_t now;
    struct effects effects;
    struct job_list unsettled, changed;
};

/* Jobs that want the same, at the same priority, in the order of their ids. If the first does not fit, none
 * does. */
struct queue {
    struct core_job *first, *last;
    uint64_t barred; /* the pass in which a guard last held it back */
};

/* core.c */
struct effect *emit(struct step *step, enum effect_kind kind, const struct core_worker *worker);

/* The job will be stored, and settled before the step ends. */
void job_touch(struct step *step, struct core_job *job);

/* life.c: what jobs of every kind go through. Each takes the string that it is given. */
void job_launch(struct step *step, struct core_job *job, size_t first_new);
void job_settle(struct step *step, struct core_job *job);
void job_stop(struct step *step, struct core_job *job, enum job_state ending, int64_t grace_ms);
void job_fail(struct step *step, struct core_job *job, enum status status, char *error);
void job_lose_results(struct step *step, struct core_job *job, char *why); /* which is said after any error */
void job_requeue(struct step *step, struct core_job *job, char *why);
void job_set_cause(struct core_job *job, char *cause);
void job_file_away(struct core *core, struct core_job *job); /* puts it in the lists that it belongs in */

/* Counts a failure, and fails the job if that is one too many. Returns whether it goes on. */
bool job_survives(struct step *step, struct core_job *job, const struct core_worker *worker, char *cause);

void worker_spawn(struct step *step, struct core_worker *worker);
void worker_stop(struct step *step, struct core_worker *worker, int64_t grace_ms);
void worker_dismiss(struct step *step, struct core_worker *worker,
                    char *why); /* it should leave in good order */
void worker_finish(struct step *step, struct core_worker *worker);

/* The first when its process has ended, and the second when nothing of it is left. */
void worker_end(struct step *step, struct core_worker *worker, char *fault, int exit_code);
void worker_lose(struct step *step, struct core_worker *worker, char *fault,
                 int exit_code);               /* `fault` may be NULL */
int64_t job_grace(const struct core_job *job); /* when it is stopped in good order */
size_t job_staying(const struct core_job *job);

/* training.c */
void training_settle(struct step *step, struct core_job *job);
void training_break(struct step *step, struct core_job *job);
void training_lose(struct step *step, struct core_worker *worker, char *fault);
void training_remind(struct step *step, const struct core_worker *worker);
void training_take_reply(struct step *step, struct core_worker *worker, const struct event *event);
void training_formed(struct step *step, struct core_job *job, uint64_t generation);
void training_tick(struct step *step, struct core_job *job);

/* queue.c */
void queue_add(struct core *core, struct core_job *job);
void queue_remove(struct core *core, struct core_job *job);
void queue_pass(struct step *step);
struct core_job *queue_first_blocked(const struct core *core);
struct guard *queue_guard(struct core *core, struct core_job *job);

/* group.c */
void group_add(struct core *core, struct core_job *actor);
void group_remove(struct core *core, struct core_job *actor);
void group_seat_actors(struct step *step, struct core_job *group);

/* preempt.c */
void preempt(struct step *step);

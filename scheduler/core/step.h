/* What the core's files share. */
#pragma once

#include "scheduler/core/capacity.h"

/* What one call of core_step works on. */
struct step {
    struct core *core;
    int64_t now;
    struct effects effects;
    struct job_list unreconciled, changed;
};

/* One owner's jobs that want the same, at the same priority and under the same limits, in the order of their
 * ids. If the first cannot start, none can. */
struct queue {
    struct core_job *first, *last;
    uint64_t held_back_in_pass; /* the pass in which a reservation last blocked it */
};

/* core.c */
struct effect *emit(struct step *step, enum effect_kind kind, const struct core_worker *worker);

/* The job will be stored, and reconciled before the step ends. */
void job_touch(struct step *step, struct core_job *job);

/* nodes.c */
void node_take_join(struct step *step, const struct event *event);
void node_take_event(struct step *step, const struct event *event); /* any other about a node */
void nodes_tick(struct step *step);

/* lifecycle.c: what jobs of every kind go through. Each frees the string that it is given. */
void job_launch(struct step *step, struct core_job *job, size_t first_new);
void job_reconcile(struct step *step, struct core_job *job);
void job_stop(struct step *step, struct core_job *job, enum job_state ending, int64_t grace_ms);
void job_fail(struct step *step, struct core_job *job, enum status status, char *error);
void job_fail_write(struct step *step, struct core_job *job, char *why); /* `why` is added to any error */
void job_cancel(struct step *step, struct core_job *job, char *why, int64_t grace_ms);
void job_requeue(struct step *step, struct core_job *job, char *why);
void job_set_cause(struct core_job *job, char *cause);
void job_update_lists(struct core *core, struct core_job *job); /* its queue, and the core's lists */

/* Counts a failure, and fails the job if that is one too many. Returns whether it goes on. */
bool job_count_failure(struct step *step, struct core_job *job, const struct core_worker *worker,
                       char *cause);
void job_excuse_failure(struct core_job *job, char *cause); /* it is a node's, and the job goes on */

void worker_note_failure(struct step *step, const struct core_worker *worker, const char *cause);
void worker_spawn(struct step *step, struct core_worker *worker);
void worker_stop(struct step *step, struct core_worker *worker, int64_t grace_ms);
void worker_drain(struct step *step, struct core_worker *worker,
                  char *why); /* it should leave in good order */
void worker_fail(struct step *step, struct core_worker *worker, enum status status, enum call call,
                 const char *error); /* it has replied with one */
void worker_finish(struct step *step, struct core_worker *worker);

/* The first when its process has ended, and the second when nothing of it is left. */
void worker_end(struct step *step, struct core_worker *worker, char *failure, int exit_code);
void worker_lose(struct step *step, struct core_worker *worker, char *failure,
                 int exit_code);               /* `failure` may be NULL */
int64_t job_grace(const struct core_job *job); /* when it is stopped in good order */
size_t job_count_staying(const struct core_job *job);

/* training.c */
void training_reconcile(struct step *step, struct core_job *job);
void training_abort(struct step *step, struct core_job *job);
void training_evict(struct step *step, struct core_worker *worker, int64_t grace_ms); /* counts no failure */
void training_break(struct step *step, struct core_job *job, char *how);
void training_lose(struct step *step, struct core_worker *worker, char *failure);
void training_resend(struct step *step, const struct core_worker *worker);
void training_take_reply(struct step *step, struct core_worker *worker, const struct event *event);
void training_note_entered(struct core_job *job);
void training_formed(struct step *step, struct core_job *job, uint64_t generation);
void training_tick(struct step *step, struct core_job *job);

/* cancellation.c. The first returns whether the cancel is deferred, and the second makes one that is due. */
bool cancellation_defer(struct step *step, struct core_job *job, const char *why);
void cancellation_resume(struct step *step, struct core_job *job);

enum error_kind {
    ERROR_ORDINARY,
    ERROR_REFUSAL,   /* of the job's own input */
    ERROR_OF_DEVICE, /* its worker is lost, and the others make good what it leaves undone */
};

/* blame.c. Each notes the failure against the worker's node, and may have the job avoid that. */
bool blame_error(struct step *step, const struct core_worker *worker, const char *error,
                 enum error_kind kind); /* returns whether it is the node's */
bool blame_crash(struct step *step, const struct core_worker *worker, char *cause); /* as job_count_failure */
bool blame_node(struct step *step, const struct core_worker *worker, const char *cause,
                int64_t back_off_ms); /* returns false if the job cannot do without it */
void blame_finish(struct step *step, struct core_job *job,
                  int64_t grace_ms); /* it succeeds, unless rank 0 failed after the last step */
char *cause_with_node(const struct core *core, const struct core_worker *worker, char *cause);

/* attempts.c: a command's workers have been placed. Its `world_size` is still that of the last attempt. */
void attempt_begin(struct step *step, struct core_job *job);

/* elastic_commands.c */
void command_note_added(struct step *step, struct core_job *job); /* before its former nodes are replaced */
bool command_blame_node(struct step *step, const struct core_worker *worker, const char *failure,
                        int exit_code);

/* avoidance.c */
struct suspect *avoidance_note_failure(struct step *step, const struct core_worker *worker,
                                       const char *cause);
void avoidance_note_success(struct core_node *node);
void avoidance_begin(struct step *step, struct core_job *job, struct suspect *suspect, int64_t first_ms);
void avoidance_end(struct step *step, struct core_job *job, struct suspect *suspect);
void avoidance_begin_for_all(struct step *step, uint32_t node, char *cause);
void avoidance_renew(struct step *step, struct core_job *job); /* as it is queued again */
void avoidance_clear(struct step *step, uint32_t node);
void avoidance_tick(struct step *step);
void suspect_forget_error(struct suspect *suspect);
bool job_is_suspicious(const struct core_job *job);

/* stalls.c */
void stalls_note_heartbeat(struct step *step, struct core_worker *worker, const struct event *event);
bool stalls_hold_up(const struct core_job *job); /* whether a worker seems to be stuck, and is awaited */
void stalls_tick(struct step *step, struct core_job *job);

/* partitions.c */
void partition_note(struct core_worker *worker, const uint32_t *ranks, size_t count);
bool partition_resolve(struct step *step, struct core_job *job); /* returns whether it has evicted any */

/* stragglers.c */
void stragglers_reset(struct step *step, struct core_job *job);
void stragglers_tick(struct step *step, struct core_job *job);

/* programs.c */
void programs_take_attach(struct step *step, struct core_worker *worker, const struct event *event);
void programs_rank_nodes(struct core_job *job);
void programs_note_done(struct core_worker *worker, bool is_main);
void programs_take_finish(struct step *step, struct core_worker *worker);
void programs_take_end(struct step *step, struct core_worker *worker, const struct event *event,
                       char *failure);
void programs_reconcile_end(struct step *step, struct core_job *job);
void programs_resume(struct core_job *job); /* after a restart */

/* queue.c */
void queue_add(struct core *core, struct core_job *job);
void queue_remove(struct core *core, struct core_job *job);
void queue_pass(struct step *step);
bool queue_lets_take_cpus(struct core *core, const struct core_worker *worker); /* which has released them */
struct core_job *queue_first_blocked(const struct core *core);
struct reservation *queue_reserve(struct core *core, struct core_job *job);
void reservations_tick(struct step *step);
bool reservation_holds_back(const struct core *core, const struct reservation *reservation,
                            const struct core_job *job);

/* fair_share.c */
void fair_share_account(struct core *core, int64_t now);
void fair_share_count_node(struct core *core, const struct core_node *node, int sign);
void fair_share_update(const struct core *core, struct core_owner *owner);
bool job_outranks(const struct core *core, const struct core_job *a, const struct core_job *b);

/* limits.c */
void limits_charge(struct core *core, const struct core_worker *worker, int sign);
void limits_find_waiting(struct core *core); /* sets each owner's `limited` */
void limits_forget_waiting(struct core *core, const struct core_job *job);
int64_t limits_allowance(const struct core *core, const struct core_job *job); /* further workers */
bool limits_let_start(const struct core *core, const struct core_job *job);
bool limits_let_take_cpus(const struct core *core, const struct core_job *job); /* for one worker */
void limits_explain(const struct core *core, const struct core_job *job, struct text *out);
void array_join(struct core *core, struct core_job *job);
void array_leave(struct core *core, struct core_job *job);
void array_count_running(struct core *core, const struct core_job *job, int change);

/* group.c */
void group_add(struct core *core, struct core_job *actor);
void group_remove(struct core *core, struct core_job *actor);
int64_t group_count_room(const struct core *core, const struct demand *demand); /* in seats */
void group_seat_actors(struct step *step, struct core_job *group);

/* preempt.c */
void preempt(struct step *step);

/* A callback that the tests script through its options. It prints every hook with `trace`, and does
 * `action` in `hook` on `rank`, from `step` on. */
#include <troupe/callback.h>

#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum action {
    NOTHING,
    STOP,
    FAIL,
    LOG,
    CRASH,
    EXIT,
    HANG,
    DAWDLE,
    SPAWN,
    TERMINATE,
    FLOOD,
    BARRIER,
    TOGETHER,
    RATE,
    CHECKPOINT,
    TENSORS,
    ESCAPE,
    LOG_NAN,
    SCRIBBLE,
    PARAMETERS
};

struct probe {
    bool trace;
    const char *hook;
    int64_t rank, step;
    enum action action;
};

static troupe_status create(void **self, troupe_options *options)
{
    static const char *const actions[] = {
        "nothing",    "stop",    "fail",      "log",     "crash",    "exit",       "hang",
        "dawdle",     "spawn",   "terminate", "flood",   "barrier",  "together",   "rate",
        "checkpoint", "tensors", "escape",    "log_nan", "scribble", "parameters", NULL};
    struct probe *probe = *self = malloc(sizeof *probe);
    if (!probe)
        return troupe_fail(options, "out of memory");

    *probe = (struct probe){
        .trace = troupe_option_boolean(options, "trace", false),
        .hook = troupe_option_text(options, "hook", ""),
        .rank = troupe_option_integer(options, "rank", -1, -1, 1024),
        .step = troupe_option_integer(options, "step", 0, 0, INT64_MAX),
        .action = (enum action)troupe_option_choice(options, "action", actions),
    };
    return TROUPE_OK;
}

static troupe_status destroy(void *self)
{
    free(self);
    return TROUPE_OK;
}

/* One child that ignores SIGTERM, and one that also leaves the process group. */
static void spawn_children(void)
{
    for (int leaves = 0; leaves < 2; leaves++) {
        if (fork() != 0)
            continue;
        if (leaves)
            setsid();
        signal(SIGTERM, SIG_IGN);
        execlp("sleep", "sleep", "600", (char *)NULL);
        _exit(1);
    }
    puts("spawned");
}

static void terminate_child(void)
{
    pid_t child = fork();
    if (child == 0)
        _exit(execlp("sleep", "sleep", "600", (char *)NULL));

    int status = 0;
    if (child > 0 && kill(child, SIGTERM) == 0 && waitpid(child, &status, 0) == child)
        printf("signal %d\n", WTERMSIG(status));
}

/* Writes notes.txt in the working directory, in place if it is there. */
static void scribble(void)
{
    FILE *file = fopen("notes.txt", "w");
    if (file) {
        fputs("scribbled\n", file);
        fclose(file);
    }
}

static troupe_status work_together(troupe_trainer *trainer)
{
    static const char *const names[] = {"sum", "mean", "min", "max"};
    for (int i = 0; i < 4; i++) {
        double value = troupe_rank(trainer) + 1;
        if (troupe_all_reduce(trainer, &value, 1, (troupe_reduction)(TROUPE_SUM + i)) != TROUPE_OK)
            return TROUPE_FAILED;
        troupe_log(trainer, names[i], value);
    }

    int word = troupe_rank(trainer);
    troupe_status status = troupe_broadcast(trainer, &word, sizeof word, troupe_world_size(trainer) - 1);
    troupe_log(trainer, "broadcast", word);
    return status;
}

/* Logs the last bias, and the whole gradient's squared norm. */
static troupe_status read_tensors(troupe_trainer *trainer)
{
    float values[64];
    double squares = 0;
    const char *name = "";
    for (size_t i = 0; troupe_tensor_name(trainer, i); i++) {
        name = troupe_tensor_name(trainer, i);
        size_t count = troupe_tensor_size(trainer, name);
        if (count > 64 || troupe_read_gradient(trainer, name, values, count) != TROUPE_OK)
            return TROUPE_FAILED;
        for (size_t j = 0; j < count; j++)
            squares += (double)values[j] * values[j];
    }

    troupe_log(trainer, "squares", squares);
    if (troupe_read_parameter(trainer, name, values, troupe_tensor_size(trainer, name)) != TROUPE_OK)
        return TROUPE_FAILED;
    troupe_log(trainer, name, values[0]);
    return TROUPE_OK;
}

/* Logs their sum, with no collective of its own. */
static troupe_status read_parameters(troupe_trainer *trainer)
{
    float values[64];
    double sum = 0;
    for (size_t i = 0; troupe_tensor_name(trainer, i); i++) {
        const char *name = troupe_tensor_name(trainer, i);
        size_t count = troupe_tensor_size(trainer, name);
        if (count > 64 || troupe_read_parameter(trainer, name, values, count) != TROUPE_OK)
            return TROUPE_FAILED;
        for (size_t j = 0; j < count; j++)
            sum += values[j];
    }
    troupe_log(trainer, "sum", sum);
    return TROUPE_OK;
}

static troupe_status act(struct probe *probe, troupe_trainer *trainer)
{
    switch (probe->action) {
    case STOP:
        troupe_request_stop(trainer);
        break;
    case PARAMETERS:
        return read_parameters(trainer);
    case FAIL:
        return troupe_fail(trainer, "as asked, at step %d", (int)troupe_step(trainer));
    case LOG:
        troupe_log(trainer, "rank", troupe_rank(trainer));
        troupe_log(trainer, "loss", troupe_loss(trainer));
        if (troupe_rank(trainer) + 1 == troupe_world_size(trainer))
            troupe_log(trainer, "only \"last\"", 7);
        break;
    case CRASH:
        abort();
    case EXIT:
        _exit(0);
    case HANG:
        puts("hanging");
        for (unsigned left = 600; left > 0;)
            left = sleep(left);
        break;
    case DAWDLE:
        sleep(6);
        probe->action = NOTHING;
        break;
    case SPAWN:
        spawn_children();
        break;
    case TERMINATE:
        terminate_child();
        break;
    case FLOOD:
        for (int i = 0; i < 20000; i++)
            printf("%01000d\n", i);
        break;
    case BARRIER:
        return troupe_barrier(trainer);
    case TOGETHER:
        return work_together(trainer);
    case RATE:
        troupe_set_learning_rate(trainer, 0.5 + troupe_rank(trainer));
        break;
    case CHECKPOINT:
        troupe_request_checkpoint(trainer);
        probe->action = NOTHING;
        break;
    case TENSORS:
        return read_tensors(trainer);
    case ESCAPE:
        troupe_write_file(trainer, "../escaped", "", 0);
        break;
    case LOG_NAN:
        troupe_log(trainer, "score", NAN);
        break;
    case SCRIBBLE:
        scribble();
        break;
    case NOTHING:
        break;
    }
    return TROUPE_OK;
}

static troupe_status visit(struct probe *probe, troupe_trainer *trainer, const char *hook)
{
    if (probe->trace)
        printf("%s %d %d\n", hook, troupe_epoch(trainer), (int)troupe_step(trainer));
    bool is_ours = probe->rank < 0 || probe->rank == troupe_rank(trainer);
    return is_ours && strcmp(hook, probe->hook) == 0 && troupe_step(trainer) >= probe->step
               ? act(probe, trainer)
               : TROUPE_OK;
}

/* clang-format off */
#define PLAIN_HOOKS(X) \
    X(setup) X(on_membership_change) X(on_save_checkpoint) X(on_fit_start) X(on_train_start) \
    X(on_train_epoch_start) X(on_train_batch_start) \
    X(on_after_backward) X(on_before_optimizer_step) X(on_train_batch_end) X(on_validation_start) \
    X(on_validation_epoch_start) X(on_validation_batch_start) X(on_validation_batch_end) \
    X(on_validation_epoch_end) X(on_validation_end) X(on_train_epoch_end) X(on_train_end) X(on_fit_end) X(teardown)
/* clang-format on */

#define DEFINE(hook) \
    static troupe_status hook(void *self, troupe_trainer *trainer) \
    { \
        return visit(self, trainer, #hook); \
    }
#define REGISTER(hook) TROUPE_HOOK(hook, hook),

PLAIN_HOOKS(DEFINE)

static troupe_status on_exception(void *self, troupe_trainer *trainer, const char *message)
{
    printf("because %s\n", message);
    return visit(self, trainer, "on_exception");
}

static troupe_status on_load_checkpoint(void *self, troupe_trainer *trainer, const void *state, size_t size)
{
    (void)state, (void)size;
    return visit(self, trainer, "on_load_checkpoint");
}

TROUPE_CALLBACK("probe", PLAIN_HOOKS(REGISTER) REGISTER(on_exception) REGISTER(on_load_checkpoint)
                             REGISTER(create) TROUPE_HOOK(destroy, destroy));

#include "tests/unit/ranks.h"

#include "tests/unit/unit.h"

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { TIMEOUT_SECONDS = 60 };

struct shared {
    pthread_barrier_t all;
    char addresses[MAX_RANKS][1024];
    size_t sizes[MAX_RANKS];
};

const char *device_name = "cpu";
int64_t group_timeout_ms = INT64_C(1000) * TIMEOUT_SECONDS;

const uint32_t *group_nodes;

void check_failed(const char *condition, const char *file, int line)
{
    fprintf(stderr, "%s:%d: %s\n", file, line, condition);
    _exit(1);
}

static void run_rank(struct rank *self, const char *backend_name, void (*body)(struct rank *self))
{
    const struct device_ops *ops = NULL;
    const struct device_backend *device_backend = NULL;
    CHECK(device_find(device_name, &ops, &self->err) == STATUS_OK);
    CHECK(device_backend_find(backend_name, &device_backend, &self->err) == STATUS_OK);
    CHECK(ops->open(&(struct device_settings){1, self->world, .precision = TROUPE_FLOAT32}, &self->device,
                    &self->err) == STATUS_OK);
    CHECK(ops->reserve(self->device, 0, &self->err) == STATUS_OK);

    struct text address = {0};
    struct group_config config = {self->rank,
                                  self->world,
                                  self->world,
                                  "127.0.0.1",
                                  .device = self->device,
                                  .timeout_ms = group_timeout_ms,
                                  .device_backend = device_backend,
                                  .nodes = group_nodes};
    const struct backend *backend = backend_find(device_backend ? "gloo" : backend_name);
    CHECK(collective_listen(backend, &config, &self->group, &address, &self->err) == STATUS_OK);

    memcpy(self->shared->addresses[self->rank], text_string(&address),
           self->shared->sizes[self->rank] = address.length);
    pthread_barrier_wait(&self->shared->all);
    for (int rank = 0; rank < self->world; rank++)
        self->addresses[rank] =
            (struct address){self->shared->addresses[rank], self->shared->sizes[rank], .host = NULL};

    body(self);
    collective_destroy(self->group);
    ops->close(self->device);
    text_free(&address);
}

/* A rank that is killed with SIGKILL was meant to be. Any other failure ends them all. */
static void await_ranks(pid_t *pids, int world)
{
    bool failed = false;
    for (int left = world; left > 0; left--) {
        int status;
        pid_t pid = wait(&status);
        failed |= status != 0 && !(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
        for (int rank = 0; rank < world; rank++) {
            pids[rank] = pids[rank] == pid ? 0 : pids[rank];
            if (failed && pids[rank])
                kill(pids[rank], SIGKILL);
        }
    }
    assert_false(failed);
}

void on_ranks(void **state, int world, void (*body)(struct rank *self))
{
    struct shared *shared =
        mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pthread_barrierattr_t attributes;
    pthread_barrierattr_init(&attributes);
    pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&shared->all, &attributes, (unsigned)world);

    pid_t pids[MAX_RANKS];
    for (int rank = 0; rank < world; rank++) {
        pids[rank] = fork();
        assert_true(pids[rank] >= 0);
        if (pids[rank] == 0) {
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            signal(SIGSEGV, SIG_DFL);
            alarm(TIMEOUT_SECONDS);
            run_rank(&(struct rank){rank, world, .shared = shared}, *state, body);
            _exit(0);
        }
    }
    await_ranks(pids, world);
    munmap(shared, sizeof *shared);
}

void join(struct rank *self)
{
    if (collective_connect(self->group, self->addresses, &self->err) != STATUS_OK)
        check_failed(self->err.message, __FILE__, __LINE__);
}

void leave(struct rank *self)
{
    pthread_barrier_wait(&self->shared->all);
}

float fetch(struct rank *self, const float *on_device)
{
    float value = 0;
    CHECK(self->device->ops->download(self->device, &value, on_device, sizeof value, &self->err) ==
          STATUS_OK);
    return value;
}

#include "worker/device/cpu/team.h"

#include "base/event_count.h"
#include "base/memory.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

struct helper {
    struct team *team;
    size_t member;
    pthread_t thread;
};

struct team {
    struct event_count start, finish;
    atomic_size_t working;
    team_task *task; /* NULL tells the helpers to leave */
    void *context;
    size_t size, started; /* both count the caller */
    int64_t spin;
    struct helper helpers[];
};

static void *help(void *context)
{
    struct helper *helper = context;
    struct team *team = helper->team;
    for (unsigned seen = 0;; seen++) {
        event_count_wait(&team->start, seen, team->spin);
        if (!team->task)
            return NULL;

        team->task(team->context, helper->member, team->size);
        if (atomic_fetch_sub(&team->working, 1) == 1)
            event_count_notify(&team->finish);
    }
}

static size_t team_bytes(size_t size)
{
    return sizeof(struct team) + size * sizeof(struct helper);
}

enum status team_create(size_t size, int64_t spin_nanoseconds, struct team **out, struct error *err)
{
    void *pages; /* which are aligned, as beacons need */
    enum status status = pages_map(team_bytes(size), &pages, err);
    if (status != STATUS_OK)
        return status;

    struct team *team = pages;
    team->size = size;
    team->spin = spin_nanoseconds;
    for (team->started = 1; team->started < size; team->started++) {
        struct helper *helper = &team->helpers[team->started];
        *helper = (struct helper){.team = team, .member = team->started};
        int failure = pthread_create(&helper->thread, NULL, help, helper);
        if (failure) {
            team_destroy(team);
            return error_set(err, STATUS_FAILED, "start %zu threads (resources.cpus): %s", size,
                             strerror(failure));
        }
    }

    *out = team;
    return STATUS_OK;
}

void team_destroy(struct team *team)
{
    if (!team)
        return;

    team->task = NULL;
    event_count_notify(&team->start);
    for (size_t i = 1; i < team->started; i++)
        pthread_join(team->helpers[i].thread, NULL);
    pages_unmap(team, team_bytes(team->size));
}

void team_run(struct team *team, size_t work, size_t grain, team_task *task, void *context)
{
    if (team->size == 1 || work < 2 * grain) {
        task(context, 0, 1);
        return;
    }

    unsigned seen = event_count_read(&team->finish);
    team->task = task;
    team->context = context;
    atomic_store(&team->working, team->size - 1);
    event_count_notify(&team->start);

    task(context, 0, team->size);
    event_count_wait(&team->finish, seen, team->spin);
}

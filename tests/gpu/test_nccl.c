/* What only the NCCL back end has to survive. unit/test_collective.c has what every back end must do. */
#include "tests/unit/unit.h"

#include "tests/unit/ranks.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <unistd.h>

static void start_device_sum(struct rank *self, float value)
{
    CHECK(collective_allocate(self->group, sizeof value, &self->on_device, &self->err) == STATUS_OK);
    device_upload(self->device, self->on_device, &value, sizeof value);
    struct operation sum = {OPERATION_ALL_REDUCE, ITEM_FLOAT, self->on_device, .count = 1};
    CHECK(collective_run(self->group, &sum, &self->err) == STATUS_OK);
}

static void take_rubbish(struct rank *self)
{
    join(self);
    leave(self);
    if (self->rank == 2) {
        collective_retire(self->group);
        CHECK(collective_fence(self->group, "a test", &self->err) == STATUS_BROKEN);
        return;
    }

    start_device_sum(self, 1);
    CHECK(fetch(self, self->on_device) != 3);
    CHECK(collective_fence(self->group, "a test", &self->err) == STATUS_BROKEN);
}

static void what_an_aborted_peer_delivers_is_never_confirmed(void **state)
{
    on_ranks(state, 3, take_rubbish);
}

static void *abort_once_awaited(void *context)
{
    struct rank *self = context;
    while (!collective_is_awaited(self->group))
        sched_yield();
    collective_abort(self->group);
    return NULL;
}

static void *check_peers(void *context)
{
    struct rank *self = context;
    while (collective_status(self->group, &(struct error){0}) == STATUS_OK) {
        collective_check_peers(self->group);
        sched_yield();
    }
    return NULL;
}

/* Rank 1 never comes, so freeing memory blocks rank 0 until the other thread has had its effect. */
static void block_in_the_driver(struct rank *self, void *(*other_thread)(void *))
{
    pthread_t thread;
    start_device_sum(self, 1);
    CHECK(!collective_is_awaited(self->group));
    CHECK(pthread_create(&thread, NULL, other_thread, self) == 0);
    collective_release(self->group, self->on_device);
    pthread_join(thread, NULL);
    CHECK(collective_fence(self->group, "a test", &self->err) == STATUS_BROKEN);
}

static void block_until_aborted(struct rank *self)
{
    join(self);
    if (self->rank == 0)
        block_in_the_driver(self, abort_once_awaited);
    leave(self);
}

static void an_abort_releases_a_rank_that_is_blocked_in_the_driver(void **state)
{
    on_ranks(state, 2, block_until_aborted);
}

static void block_until_cut_off(struct rank *self)
{
    join(self);
    leave(self);
    if (self->rank == 1)
        kill(getpid(), SIGKILL);
    block_in_the_driver(self, check_peers);
    CHECK(strstr(self->err.message, "lost rank 1"));
}

static void a_broken_connection_on_the_host_ends_a_wait_on_the_device(void **state)
{
    on_ranks(state, 2, block_until_cut_off);
}

int main(void)
{
    device_name = "cuda";
    signal(SIGPIPE, SIG_IGN);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(what_an_aborted_peer_delivers_is_never_confirmed, "nccl"),
        cmocka_unit_test_prestate(an_abort_releases_a_rank_that_is_blocked_in_the_driver, "nccl"),
        cmocka_unit_test_prestate(a_broken_connection_on_the_host_ends_a_wait_on_the_device, "nccl"),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

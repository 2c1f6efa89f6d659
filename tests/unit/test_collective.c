/* One suite for every back end. With the argument "cuda" the device is a GPU, and NCCL is among them. */
#include "tests/unit/unit.h"

#include "base/random.h"
#include "tests/unit/ranks.h"

#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <sys/socket.h>
#include <unistd.h>

static bool is_order_checked;

static enum status run(struct rank *self, enum operation_kind kind, enum item_type type, void *buffer,
                       size_t count)
{
    struct operation operation = {kind, type, buffer, count, .root = self->world - 1, .is_on_host = true};
    if (!self->on_device)
        return collective_run(self->group, &operation, &self->err);

    bool has_parts = kind == OPERATION_REDUCE_SCATTER || kind == OPERATION_ALL_GATHER;
    size_t bytes = count * type * (has_parts ? (size_t)self->world : 1);
    operation.buffer = self->on_device;
    operation.is_on_host = false;
    device_upload(self->device, self->on_device, buffer, bytes);
    enum status status = collective_run(self->group, &operation, &self->err);
    return status == STATUS_OK
               ? self->device->ops->download(self->device, buffer, self->on_device, bytes, &self->err)
               : status;
}

static enum status barrier(struct rank *self)
{
    return run(self, OPERATION_ALL_REDUCE, ITEM_FLOAT, &(float){0}, 1);
}

/* These round differently in any other order. Where none is promised, they are short enough to add exactly.
 */
static float value_of(int rank, size_t index)
{
    float value = (float)random_uniform((uint64_t)rank, index) - 0.5F;
    return is_order_checked ? value : roundf(value * 4096);
}

static float sum_of(int world, size_t index)
{
    float sum = value_of(0, index);
    for (int rank = 1; rank < world; rank++)
        sum += value_of(rank, index);
    return sum;
}

static float *filled(const struct rank *self, float *buffer, size_t count)
{
    for (size_t i = 0; i < count; i++)
        buffer[i] = value_of(self->rank, i);
    return buffer;
}

static void check_operations(struct rank *self, float *buffer, size_t count)
{
    size_t whole = count * (size_t)self->world, ours = count * (size_t)self->rank;
    CHECK(run(self, OPERATION_REDUCE_SCATTER, ITEM_FLOAT, filled(self, buffer, whole), count) == STATUS_OK);
    for (size_t i = ours; i < ours + count; i++)
        CHECK(buffer[i] == sum_of(self->world, i));

    CHECK(run(self, OPERATION_ALL_GATHER, ITEM_FLOAT, filled(self, buffer, whole), count) == STATUS_OK);
    for (size_t i = 0; i < whole; i++)
        CHECK(buffer[i] == value_of((int)(i / count), i));

    CHECK(run(self, OPERATION_ALL_REDUCE, ITEM_FLOAT, filled(self, buffer, whole), count) == STATUS_OK);
    for (size_t i = 0; i < whole; i++)
        CHECK(buffer[i] == (i < count ? sum_of(self->world, i) : value_of(self->rank, i)));

    CHECK(run(self, OPERATION_REDUCE, ITEM_FLOAT, filled(self, buffer, count), count) == STATUS_OK);
    for (size_t i = 0; self->rank == self->world - 1 && i < count; i++)
        CHECK(buffer[i] == sum_of(self->world, i));

    CHECK(run(self, OPERATION_BROADCAST, ITEM_BYTE, filled(self, buffer, count), count * sizeof(float)) ==
          STATUS_OK);
    for (size_t i = 0; i < count; i++)
        CHECK(buffer[i] == value_of(self->world - 1, i));
}

static void compute(struct rank *self)
{
    static const size_t counts[] = {0, 1, 3, 512, 513, 4097, 300007};
    size_t most = 300007 * (size_t)self->world;
    void *registered = NULL, *private = memory_new(most, sizeof(float));
    join(self);
    CHECK(collective_allocate(self->group, most * sizeof(float), &registered, &self->err) == STATUS_OK);
    if (!self->device->ops->is_host) {
        self->on_device = registered;
        registered = private;
    }

    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        check_operations(self, registered, counts[i]);
        check_operations(self, self->rank % 2 ? registered : private, counts[i]);
    }

    double precise[] = {1 + 0x1p-40, self->rank};
    CHECK(run(self, OPERATION_ALL_REDUCE, ITEM_DOUBLE, precise, 2) == STATUS_OK);
    CHECK(precise[0] == self->world * (1 + 0x1p-40) && 2 * precise[1] == self->world * (self->world - 1));
    free(private);
    leave(self);
}

static void sums_are_in_rank_order_for_any_size_and_memory(void **state)
{
    for (int world = 1; world <= 5; world += 1 + (world == 3))
        on_ranks(state, world, compute);
}

static void queue_up(struct rank *self)
{
    enum { QUEUED = 100, COUNT = 700 };
    uint64_t tickets[QUEUED];
    void *memory = NULL;
    join(self);
    CHECK(collective_allocate(self->group, QUEUED * COUNT * sizeof(float), &memory, &self->err) == STATUS_OK);

    float(*buffers)[COUNT] = memory, values[COUNT];
    for (int i = 0; i < QUEUED; i++) {
        device_upload(self->device, buffers[i], filled(self, values, COUNT), sizeof values);
        struct operation sum = {OPERATION_ALL_REDUCE, ITEM_FLOAT, buffers[i], .count = COUNT - 3 * (size_t)i};
        tickets[i] = collective_start(self->group, &sum, 1);
    }

    for (int i = self->rank; i < QUEUED; i += 7) { /* ranks need not wait at the same points */
        CHECK(collective_wait(self->group, tickets[i], &self->err) == STATUS_OK);
        CHECK(fetch(self, &buffers[i][5]) == sum_of(self->world, 5));
    }
    CHECK(barrier(self) == STATUS_OK);
    CHECK(fetch(self, &buffers[QUEUED - 1][5]) == sum_of(self->world, 5));
    leave(self);
}

static void queued_operations_finish_in_order(void **state)
{
    on_ranks(state, 3, queue_up);
}

static void share_common(struct rank *self)
{
    void *memory = NULL;
    join(self);
    CHECK(collective_allocate_replicated(self->group, MAX_RANKS * sizeof(float), &memory, &self->err) ==
          STATUS_OK);

    float *common = memory;
    for (size_t round = 0; round < 200; round++) {
        device_upload(self->device, &common[self->rank], &(float){value_of(self->rank, round)},
                      sizeof(float));
        struct operation gather = {OPERATION_ALL_GATHER, ITEM_FLOAT, common, .count = 1};
        CHECK(collective_run(self->group, &gather, &self->err) == STATUS_OK);
        for (int rank = 0; rank < self->world; rank++)
            CHECK(fetch(self, &common[rank]) == value_of(rank, round));
        CHECK(barrier(self) == STATUS_OK);
    }
    leave(self);
}

static void common_memory_is_whole_after_each_gather(void **state)
{
    on_ranks(state, 3, share_common);
}

static enum status exchange(struct rank *self, struct p2p_op send, struct p2p_op receive)
{
    return collective_run(
        self->group,
        &(struct operation){OPERATION_EXCHANGE, .send = send, .receive = receive, .is_on_host = true},
        &self->err);
}

static void pass_around(struct rank *self)
{
    enum { COUNT = 500000 };
    static float out[COUNT], in[COUNT];
    int next = (self->rank + 1) % self->world, previous = (self->rank + self->world - 1) % self->world;
    join(self);
    CHECK(exchange(self, (struct p2p_op){next, filled(self, out, COUNT), sizeof out},
                   (struct p2p_op){previous, in, sizeof in}) == STATUS_OK);
    for (size_t i = 0; i < COUNT; i++)
        CHECK(in[i] == value_of(previous, i));

    struct p2p_op none = {.peer = NOBODY}; /* rank 1 takes no part */
    if (self->rank == 0)
        CHECK(exchange(self, (struct p2p_op){2, out, 4}, none) == STATUS_OK);
    if (self->rank == 2)
        CHECK(exchange(self, none, (struct p2p_op){0, in, 4}) == STATUS_OK && in[0] == value_of(0, 0));
    leave(self);
}

static void a_ring_of_exchanges_does_not_deadlock(void **state)
{
    on_ranks(state, 3, pass_around);
}

static void disagree(struct rank *self)
{
    static float buffer[9000];
    join(self);
    CHECK(run(self, OPERATION_ALL_REDUCE, ITEM_FLOAT, buffer, self->rank == 2 ? 9000 : 8) ==
          STATUS_UNANIMOUS);
    CHECK(strstr(self->err.message, "rank 2 is in an all-reduce of 9000 floats"));
    CHECK(strstr(self->err.message, "is in an all-reduce of 8 floats"));
    leave(self);
}

static void ranks_that_disagree_are_named(void **state)
{
    on_ranks(state, 3, disagree);
}

static void *abort_group(void *context)
{
    struct rank *self = context;
    usleep((useconds_t)random_bits((uint64_t)getpid(), 0) %
           20000); /* to vary where it strikes: any time must do */
    collective_abort(self->group);
    return NULL;
}

static void expect_abort(struct rank *self, bool while_connecting)
{
    static float buffer[600000];
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, abort_group, self) == 0);
    enum status status =
        while_connecting ? collective_connect(self->group, self->addresses, &self->err) : STATUS_OK;
    while (status == STATUS_OK)
        status = run(self, OPERATION_ALL_REDUCE, ITEM_FLOAT, buffer, COUNT_OF(buffer));
    CHECK(status == STATUS_BROKEN);

    pthread_join(thread, NULL);
    CHECK(barrier(self) == STATUS_BROKEN);
}

/* The last rank is alive, but never comes. */
static void wait_for_absent_rank(struct rank *self)
{
    join(self);
    leave(self);
    if (self->rank + 1 < self->world)
        expect_abort(self, false);
    leave(self);
}

static void connect_to_absent_rank(struct rank *self)
{
    alarm(20); /* less than the handshake's timeout, so only the abort can end the wait */
    if (self->rank + 1 < self->world)
        expect_abort(self, true);
    leave(self);
}

static void *kill_self(void *context)
{
    (void)context;
    usleep((useconds_t)random_bits((uint64_t)getpid(), 0) % 10000);
    kill(getpid(), SIGKILL);
    return NULL;
}

static void lose_a_peer(struct rank *self)
{
    pthread_t thread;
    join(self);
    leave(self);
    if (self->rank == 0)
        CHECK(pthread_create(&thread, NULL, kill_self, NULL) == 0 && pthread_detach(thread) == 0);
    expect_abort(self, false);
}

static void abort_releases_a_rank_wherever_it_waits(void **state)
{
    for (int i = 0; i < 10; i++) {
        on_ranks(state, 3, wait_for_absent_rank);
        on_ranks(state, 3, connect_to_absent_rank);
        on_ranks(state, 3, lose_a_peer);
    }
}

/* TCP */

static void come_late(struct rank *self)
{
    static float buffer[4 << 20];
    join(self);
    if (self->rank == 1)
        usleep(1500 * (useconds_t)group_timeout_ms);
    CHECK(run(self, OPERATION_ALL_GATHER, ITEM_FLOAT, buffer, COUNT_OF(buffer) / 2) == STATUS_OK);
    leave(self);
}

/* Rank 0 sends to rank 1, which waits for rank 2. */
static void come_late_to_a_ring(struct rank *self)
{
    static float out[4 << 20], in[4 << 20];
    int next = (self->rank + 1) % self->world, previous = (self->rank + self->world - 1) % self->world;
    join(self);
    if (self->rank == 2)
        usleep(2000 * (useconds_t)group_timeout_ms);
    CHECK(exchange(self, (struct p2p_op){next, out, sizeof out}, (struct p2p_op){previous, in, sizeof in}) ==
          STATUS_OK);
    leave(self);
}

static void a_rank_that_is_later_than_the_timeout_is_not_lost(void **state)
{
    int64_t usual = group_timeout_ms;
    group_timeout_ms = 2000; /* the least that a socket takes */
    on_ranks(state, 2, come_late);
    on_ranks(state, 4, come_late_to_a_ring);
    group_timeout_ms = usual;
}

static size_t count_sockets(void)
{
    size_t count = 0;
    for (int fd = STDERR_FILENO + 1; fd < 4 * MAX_RANKS; fd++)
        count += getpeername(fd, (struct sockaddr *)&(struct sockaddr_storage){0},
                             &(socklen_t){sizeof(struct sockaddr_storage)}) == 0;
    return count;
}

static void compute_and_pass_around(struct rank *self)
{
    static const size_t counts[] = {0, 1, 513, 4097, 70001};
    float *buffer = memory_new(70001 * (size_t)self->world, sizeof *buffer), in;
    join(self);
    CHECK(count_sockets() <= 32 && !collective_sums_in_rank_order(self->group));
    for (size_t i = 0; i < COUNT_OF(counts) - (self->world > 20); i++)
        check_operations(self, buffer, counts[i]);

    for (int distance = 1; distance < self->world; distance += 1 + self->world / 10) {
        int from = (self->rank + self->world - distance) % self->world;
        CHECK(exchange(self,
                       (struct p2p_op){(self->rank + distance) % self->world, filled(self, buffer, 1), 4},
                       (struct p2p_op){from, &in, 4}) == STATUS_OK);
        CHECK(in == value_of(from, 0));
    }
    free(buffer);
    leave(self);
}

static void a_large_group_links_only_the_ranks_that_talk(void **state)
{
    is_order_checked = false;
    for (const int *world = (int[]){9, 19, MAX_RANKS, 0}; *world; world++)
        on_ranks(state, *world, compute_and_pass_around);
}

static void nodes_with_several_ranks_combine_them_first(void **state)
{
    is_order_checked = false;
    group_nodes = (uint32_t[]){7, 7, 7, 2, 5, 5, 1, 3, 4, 6, 6, 8, 9, 10, 10};
    for (const int *world = (int[]){4, 6, 15, 0}; *world; world++)
        on_ranks(state, *world, compute_and_pass_around);

    group_nodes = (uint32_t[]){0, 1, 1};
    on_ranks(state, 3, queue_up);
    on_ranks(state, 3, share_common);
    abort_releases_a_rank_wherever_it_waits(state);
    group_nodes = NULL;
}

static void send_in_a_barrier(struct rank *self)
{
    join(self);
    enum status status = self->rank == 0 ? barrier(self)
                                         : exchange(self, (struct p2p_op){0, &(float){1}, sizeof(float)},
                                                    (struct p2p_op){.peer = NOBODY});
    CHECK(status == STATUS_UNANIMOUS && strstr(self->err.message, "rank 1 is in a send or a receive"));
    leave(self);
}

static void send_too_much(struct rank *self)
{
    float values[2] = {0};
    struct p2p_op none = {.peer = NOBODY};
    join(self);
    enum status status = self->rank == 0 ? exchange(self, (struct p2p_op){1, values, sizeof values}, none)
                                         : exchange(self, none, (struct p2p_op){0, values, sizeof *values});
    CHECK(status == STATUS_FAILED && strstr(self->err.message, "rank 1 expects 4 bytes, but rank 0 sends 8"));
    leave(self);
}

static void a_send_that_nobody_expects_is_named_on_both_sides(void **state)
{
    on_ranks(state, 2, send_in_a_barrier);
    on_ranks(state, 2, send_too_much);
}

int main(int argc, char **argv)
{
    static char *const names[] = {"shm", "gloo", "nccl"};
    device_name = argc > 1 ? argv[1] : device_name;
    is_order_checked = strcmp(device_name, "cpu") == 0;
    int failures = 0;
    for (size_t i = 0; i < COUNT_OF(names) - (strcmp(device_name, "cpu") == 0); i++) {
        void *state = names[i];
        const struct CMUnitTest tests[] = {
            cmocka_unit_test_prestate(sums_are_in_rank_order_for_any_size_and_memory, state),
            cmocka_unit_test_prestate(queued_operations_finish_in_order, state),
            cmocka_unit_test_prestate(common_memory_is_whole_after_each_gather, state),
            cmocka_unit_test_prestate(a_ring_of_exchanges_does_not_deadlock, state),
            cmocka_unit_test_prestate(ranks_that_disagree_are_named, state),
            cmocka_unit_test_prestate(abort_releases_a_rank_wherever_it_waits, state),
        };
        print_message("backend %s\n", names[i]);
        failures += cmocka_run_group_tests(tests, NULL, NULL);
    }

    const struct CMUnitTest tcp_tests[] = {
        cmocka_unit_test_prestate(a_rank_that_is_later_than_the_timeout_is_not_lost, "gloo"),
        cmocka_unit_test_prestate(a_send_that_nobody_expects_is_named_on_both_sides, "gloo"),
        cmocka_unit_test_prestate(a_large_group_links_only_the_ranks_that_talk, "gloo"),
        cmocka_unit_test_prestate(nodes_with_several_ranks_combine_them_first, "gloo"),
    };
    return failures + (strcmp(device_name, "cpu") == 0 ? cmocka_run_group_tests(tcp_tests, NULL, NULL) : 0);
}

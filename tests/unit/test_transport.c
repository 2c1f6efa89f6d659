#include "tests/unit/unit.h"

#include "rpc/proto/scheduler.pb-c.h"
#include "rpc/transport/channel.h"
#include "rpc/transport/server.h"

#include <pthread.h>
#include <signal.h>
#include <unistd.h>

enum { MESSAGES = 500 };

struct fixture {
    struct loop *loop;
    struct contact contact;
    struct server *server;
    size_t accepted, received;
    enum status status;
    struct error why;
};

/* The server answers Watch(n) with n messages, then refuses. */
static void count_up(void *context, const void *message)
{
    for (uint32_t i = 0; i < ((const WatchRequest *)message)->job; i++) {
        JobUpdate update = JOB_UPDATE__INIT;
        update.text = (ProtobufCBinaryData){sizeof i, (uint8_t *)&i};
        stream_send(context, &update);
    }
    stream_finish(context, STATUS_INVALID, "that is all: \xC3\xA9\n");
}

static void accept_watch(void *context, struct stream *stream, const void *detail)
{
    (void)detail;
    ((struct fixture *)context)->accepted++;
    stream_handle(stream, &(struct stream_handler){.message = count_up}, stream);
}

static const struct route routes[] = {{"Watch", .accept = accept_watch}, {0}};

static void receive(void *context, const void *message)
{
    struct fixture *fixture = context;
    uint32_t expected = (uint32_t)fixture->received++;
    assert_memory_equal(((const JobUpdate *)message)->text.data, &expected, sizeof expected);
}

static void closed(void *context, enum status status, const char *why)
{
    struct fixture *fixture = context;
    fixture->status = error_set(&fixture->why, status, "%s", why);
    loop_stop(fixture->loop);
}

static void call(struct fixture *fixture, const struct contact *contact)
{
    WatchRequest request = WATCH_REQUEST__INIT;
    request.job = MESSAGES;
    struct channel *channel = channel_create(fixture->loop, contact, &scheduler__descriptor);
    stream_send(channel_call(channel, "Watch", &(struct stream_handler){.message = receive, .closed = closed},
                             fixture),
                &request);
    loop_run(fixture->loop);
    channel_destroy(channel);
}

TEST(messages_arrive_in_order_before_the_status)
{
    struct fixture *fixture = *state;
    call(fixture, &fixture->contact);
    assert_int_equal(fixture->received, MESSAGES);
    assert_int_equal(fixture->status, STATUS_INVALID);
    assert_string_equal(fixture->why.message, "that is all: \xC3\xA9\n");
}

TEST(a_call_with_the_wrong_token_reaches_no_route)
{
    struct fixture *fixture = *state;
    struct contact unauthorized = fixture->contact;
    unauthorized.token[63] = unauthorized.token[63] == '0' ? '1' : '0';
    call(fixture, &unauthorized);
    assert_int_equal(fixture->accepted, 0);
    assert_int_equal(fixture->status, STATUS_FAILED);
    assert_contains(fixture->why.message, "token");
}

TEST(an_absent_server_fails_the_call)
{
    struct fixture *fixture = *state;
    server_destroy(fixture->server);
    fixture->server = NULL;
    call(fixture, &fixture->contact);
    assert_int_equal(fixture->status, STATUS_BROKEN);
}

TEST(two_servers_cannot_share_an_address)
{
    struct fixture *fixture = *state;
    struct server *second;
    assert_int_equal(server_create(fixture->loop, &fixture->contact, "", &scheduler__descriptor, routes,
                                   fixture, &second, &fixture->why),
                     STATUS_FAILED);
}

static void stop_loop(void *loop)
{
    loop_stop(loop);
}

static void *start_timer(void *loop)
{
    static struct timer timer;
    loop_lock(loop); /* which it gets only once the loop waits */
    timer_start(loop, &timer, 0, stop_loop, loop);
    loop_unlock(loop);
    return NULL;
}

TEST(another_thread_can_wake_the_loop)
{
    struct fixture *fixture = *state;
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, start_timer, fixture->loop), 0);
    loop_run(fixture->loop);
    assert_int_equal(pthread_join(thread, NULL), 0);
}

/* A thread that took the signal would end the process. */
TEST(the_threads_of_a_loop_leave_signals_to_its_owner)
{
    sigset_t wanted, before;
    sigemptyset(&wanted);
    sigaddset(&wanted, SIGUSR1);
    pthread_sigmask(SIG_BLOCK, &wanted, &before);
    assert_false(sigismember(&before, SIGUSR1));

    kill(getpid(), SIGUSR1);
    assert_int_equal(sigtimedwait(&wanted, NULL, &(struct timespec){0}), SIGUSR1);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static int set_up(void **state)
{
    struct fixture *fixture = *state = memory_new(1, sizeof *fixture);
    return loop_create(&fixture->loop, &fixture->why) ||
           contact_create_private(&fixture->contact, &fixture->why) ||
           server_create(fixture->loop, &fixture->contact, "", &scheduler__descriptor, routes, fixture,
                         &fixture->server, &fixture->why);
}

static int tear_down(void **state)
{
    struct fixture *fixture = *state;
    server_destroy(fixture->server);
    loop_destroy(fixture->loop);
    free(fixture);
    return 0;
}

#define WITH_SERVER(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        WITH_SERVER(the_threads_of_a_loop_leave_signals_to_its_owner),
        WITH_SERVER(messages_arrive_in_order_before_the_status),
        WITH_SERVER(a_call_with_the_wrong_token_reaches_no_route),
        WITH_SERVER(an_absent_server_fails_the_call),
        WITH_SERVER(two_servers_cannot_share_an_address),
        WITH_SERVER(another_thread_can_wake_the_loop),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

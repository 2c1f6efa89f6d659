#include "tests/unit/unit.h"

#include "rpc/proto/scheduler.pb-c.h"
#include "rpc/transport/channel.h"
#include "rpc/transport/server.h"

#include <pthread.h>

enum { MESSAGES = 500 };

struct scene {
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
        JobNews news = JOB_NEWS__INIT;
        news.text = (ProtobufCBinaryData){sizeof i, (uint8_t *)&i};
        stream_send(context, &news);
    }
    stream_finish(context, STATUS_INVALID, "that is all: \xC3\xA9\n");
}

static void accept_watch(void *context, struct stream *stream, const void *detail)
{
    (void)detail;
    ((struct scene *)context)->accepted++;
    stream_handle(stream, &(struct stream_handler){.message = count_up}, stream);
}

static const struct route routes[] = {{"Watch", accept_watch, NULL}, {NULL, NULL, NULL}};

static void receive(void *context, const void *message)
{
    struct scene *scene = context;
    uint32_t expected = (uint32_t)scene->received++;
    assert_memory_equal(((const JobNews *)message)->text.data, &expected, sizeof expected);
}

static void closed(void *context, enum status status, const char *why)
{
    struct scene *scene = context;
    scene->status = error_set(&scene->why, status, "%s", why);
    loop_stop(scene->loop);
}

static void call(struct scene *scene, const struct contact *contact)
{
    WatchRequest request = WATCH_REQUEST__INIT;
    request.job = MESSAGES;
    struct channel *channel = channel_create(scene->loop, contact, &scheduler__descriptor);
    stream_send(
        channel_call(channel, "Watch", &(struct stream_handler){.message = receive, .closed = closed}, scene),
        &request);
    loop_run(scene->loop);
    channel_destroy(channel);
}

TEST(messages_arrive_in_order_before_the_status)
{
    struct scene *scene = *state;
    call(scene, &scene->contact);
    assert_int_equal(scene->received, MESSAGES);
    assert_int_equal(scene->status, STATUS_INVALID);
    assert_string_equal(scene->why.message, "that is all: \xC3\xA9\n");
}

TEST(a_call_with_the_wrong_token_reaches_no_route)
{
    struct scene *scene = *state;
    struct contact stranger = scene->contact;
    stranger.token[63] = stranger.token[63] == '0' ? '1' : '0';
    call(scene, &stranger);
    assert_int_equal(scene->accepted, 0);
    assert_int_equal(scene->status, STATUS_FAILED);
    assert_contains(scene->why.message, "token");
}

TEST(an_absent_server_fails_the_call)
{
    struct scene *scene = *state;
    server_destroy(scene->server);
    scene->server = NULL;
    call(scene, &scene->contact);
    assert_int_equal(scene->status, STATUS_BROKEN);
}

TEST(two_servers_cannot_share_an_address)
{
    struct scene *scene = *state;
    struct server *second;
    assert_int_equal(server_create(scene->loop, &scene->contact, "", &scheduler__descriptor, routes, scene,
                                   &second, &scene->why),
                     STATUS_FAILED);
}

static void stop(void *loop)
{
    loop_stop(loop);
}

static void *start_timer(void *loop)
{
    static struct timer timer;
    loop_lock(loop); /* which it gets only once the loop waits */
    timer_start(loop, &timer, 0, stop, loop);
    loop_unlock(loop);
    return NULL;
}

TEST(another_thread_can_wake_the_loop)
{
    struct scene *scene = *state;
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, start_timer, scene->loop), 0);
    loop_run(scene->loop);
    assert_int_equal(pthread_join(thread, NULL), 0);
}

static int set_up(void **state)
{
    struct scene *scene = *state = memory_new(1, sizeof *scene);
    return loop_create(&scene->loop, &scene->why) || contact_create_private(&scene->contact, &scene->why) ||
           server_create(scene->loop, &scene->contact, "", &scheduler__descriptor, routes, scene,
                         &scene->server, &scene->why);
}

static int tear_down(void **state)
{
    struct scene *scene = *state;
    server_destroy(scene->server);
    loop_destroy(scene->loop);
    free(scene);
    return 0;
}

#define STORY(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        STORY(messages_arrive_in_order_before_the_status),
        STORY(a_call_with_the_wrong_token_reaches_no_route),
        STORY(an_absent_server_fails_the_call),
        STORY(two_servers_cannot_share_an_address),
        STORY(another_thread_can_wake_the_loop),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* Uses <troupe/cluster.h> as a program would, for test_actors.py. usage: actor_stories STORY toy.so */
#include <troupe/cluster.h>

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { PATIENCE_MS = 100000, CALLS = 2000, THREADS = 4 };

static troupe_cluster *cluster;
static const char *plugin;

static void check(bool holds, const char *what, int line)
{
    if (!holds) {
        fprintf(stderr, "line %d: %s (the latest error: %s)\n", line, what, troupe_error(cluster));
        _Exit(1);
    }
}

#define CHECK(condition) check(condition, #condition, __LINE__)
#define REFUSED(call, why) CHECK((call) == TROUPE_FAILED && strstr(troupe_error(cluster), why))

static troupe_id spawn(troupe_actor_spec spec)
{
    troupe_id actor = 0;
    spec.plugin = spec.plugin ? spec.plugin : plugin;
    CHECK(troupe_spawn(cluster, &spec, &actor) == TROUPE_OK);
    return actor;
}

static troupe_future *invoke(troupe_id actor, const char *method)
{
    return troupe_invoke(cluster, actor, method, "this", 4);
}

static troupe_status await(troupe_future *future)
{
    return troupe_get(cluster, future, PATIENCE_MS, NULL, NULL);
}

static int64_t count_of(troupe_future *future)
{
    const void *result = NULL;
    CHECK(troupe_get(cluster, future, PATIENCE_MS, &result, NULL) == TROUPE_OK);
    int64_t count = *(const int64_t *)result;
    troupe_release(cluster, future);
    return count;
}

static void *bump_many(void *actor)
{
    troupe_future *futures[CALLS];
    for (int i = 0; i < CALLS; i++)
        futures[i] = invoke(*(troupe_id *)actor, "bump");
    for (int64_t i = 0, last = 0; i < CALLS; i++) {
        int64_t count = count_of(futures[i]);
        CHECK(count > last);
        last = count;
    }
    return NULL;
}

static void order(void)
{
    troupe_id actor = spawn((troupe_actor_spec){0});
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++)
        CHECK(pthread_create(&threads[i], NULL, bump_many, &actor) == 0);
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    troupe_release(cluster, invoke(actor, "bump")); /* it is made all the same */
    CHECK(count_of(invoke(actor, "bump")) == THREADS * CALLS + 2);
}

static void large(void)
{
    size_t count = 25000001, size = 0;
    uint32_t *sent = malloc(count * sizeof *sent);
    CHECK(sent != NULL);
    for (size_t i = 0; i < count; i++)
        sent[i] = (uint32_t)i;

    const void *echoed = NULL;
    troupe_future *future =
        troupe_invoke(cluster, spawn((troupe_actor_spec){0}), "echo", sent, count * sizeof *sent);
    CHECK(troupe_get(cluster, future, PATIENCE_MS, &echoed, &size) == TROUPE_OK);
    CHECK(size == count * sizeof *sent && memcmp(echoed, sent, size) == 0);
    free(sent);
}

static void waiting(void)
{
    troupe_id slow = spawn((troupe_actor_spec){0}), quick = spawn((troupe_actor_spec){0});
    troupe_future *futures[] = {invoke(slow, "block"), NULL, invoke(quick, "bump")};
    size_t first = 0;
    CHECK(troupe_wait_any(cluster, futures, 3, PATIENCE_MS, &first) == TROUPE_OK && first == 2);
    CHECK(troupe_get(cluster, futures[0], 20, NULL, NULL) == TROUPE_TIMED_OUT);
    CHECK(troupe_wait_any(cluster, futures, 2, 0, &first) == TROUPE_TIMED_OUT);
    troupe_interrupt(cluster, slow, "", 0);
    CHECK(await(futures[0]) == TROUPE_OK);
}

static void mistakes(void)
{
    troupe_id actor = spawn((troupe_actor_spec){.name = "one"}), other;
    REFUSED(await(invoke(actor, "refuse")), "actor toy: method refuse: not with this");
    REFUSED(await(invoke(actor, "bumb")), "did you mean 'bump'?");
    CHECK(count_of(invoke(actor, "bump")) == 1);

    REFUSED(troupe_spawn(cluster, &(troupe_actor_spec){.plugin = plugin, .name = "one"}, &other),
            "already has the name");
    REFUSED(troupe_spawn(cluster, &(troupe_actor_spec){.plugin = "absent.so"}, &other),
            "absent.so: No such file");
    REFUSED(troupe_spawn(cluster, &(troupe_actor_spec){.plugin = plugin, .group = actor}, &other),
            "no placement group");
    REFUSED(troupe_find(cluster, "two", &other), "no live actor is named 'two'");
    REFUSED(await(invoke(999, "bump")), "there is no job 999");
    REFUSED(await(invoke(spawn((troupe_actor_spec){.options = (const char *[]){"size=1", NULL}}), "bump")),
            "size: unknown option");
}

static void deaths(void)
{
    troupe_id actor = spawn((troupe_actor_spec){.max_restarts = 1});
    CHECK(count_of(invoke(actor, "bump")) == 1);
    troupe_future *fatal = invoke(actor, "crash"), *behind = invoke(actor, "bump");
    REFUSED(await(fatal), "(SIGABRT) in actor toy: hook method crash");
    REFUSED(await(behind), "SIGABRT");
    CHECK(count_of(invoke(actor, "bump")) == 1);
    REFUSED(await(invoke(actor, "crash")), "1 restart is allowed");
    REFUSED(await(invoke(actor, "bump")), "is dead: its process");

    actor = spawn((troupe_actor_spec){.name = "victim", .max_restarts = 5});
    CHECK(count_of(invoke(actor, "bump")) == 1);
    CHECK(troupe_kill(cluster, actor) == TROUPE_OK);
    REFUSED(await(invoke(actor, "bump")), "troupe_kill");
    spawn((troupe_actor_spec){.name = "victim"});
}

static void seats(void)
{
    troupe_id group = 0;
    CHECK(troupe_reserve(cluster, &(troupe_group_spec){.seats = 2, .cpus = 1, .placement = "strict_spread"},
                         &group) == TROUPE_OK);
    troupe_id actors[3];
    for (int i = 0; i < 3; i++)
        actors[i] = spawn((troupe_actor_spec){.cpus = 1, .group = group});
    troupe_future *third = invoke(actors[2], "bump");
    CHECK(count_of(invoke(actors[0], "bump")) == 1 && count_of(invoke(actors[1], "bump")) == 1);
    CHECK(troupe_get(cluster, third, 0, NULL, NULL) == TROUPE_TIMED_OUT);

    CHECK(troupe_kill(cluster, actors[0]) == TROUPE_OK && count_of(third) == 1);
    CHECK(troupe_kill(cluster, group) == TROUPE_OK);
    REFUSED(await(invoke(actors[1], "bump")), "placement group");
}

/* For each line of its input, it bumps an actor that it owns and one that is detached. */
static void lingering(void)
{
    troupe_id owned = spawn((troupe_actor_spec){.name = "owned"}), detached;
    if (troupe_find(cluster, "detached", &detached) != TROUPE_OK)
        detached = spawn((troupe_actor_spec){.name = "detached", .is_detached = true});
    for (int c; (c = getchar()) != EOF; fflush(stdout))
        if (c == '\n')
            printf("%lld %lld\n", (long long)count_of(invoke(owned, "bump")),
                   (long long)count_of(invoke(detached, "bump")));
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*tell)(void);
    } stories[] = {{"order", order},   {"large", large}, {"waiting", waiting},    {"mistakes", mistakes},
                   {"deaths", deaths}, {"seats", seats}, {"lingering", lingering}};

    char error[1024] = "usage: actor_stories STORY toy.so";
    cluster = argc == 3 ? troupe_connect(NULL, error, sizeof error) : NULL;
    for (size_t i = 0; cluster && i < sizeof stories / sizeof *stories; i++) {
        if (strcmp(argv[1], stories[i].name) == 0) {
            plugin = argv[2];
            stories[i].tell();
            troupe_disconnect(cluster);
            return 0;
        }
    }
    fprintf(stderr, "%s\n", error);
    return 2;
}

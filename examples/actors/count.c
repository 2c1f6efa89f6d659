/* Spawns a counter, and bumps it three times. usage: count counter.so */
#include <troupe/cluster.h>

#include <stdio.h>

int main(int argc, char **argv)
{
    char error[1024] = "usage: count counter.so";
    troupe_cluster *cluster = argc == 2 ? troupe_connect(NULL, error, sizeof error) : NULL;
    if (!cluster) {
        fprintf(stderr, "%s\n", error);
        return 2;
    }

    troupe_id counter;
    troupe_actor_spec spec = {.plugin = argv[1], .options = (const char *[]){"start=10", NULL}};
    troupe_status status = troupe_spawn(cluster, &spec, &counter);
    for (int i = 0; status == TROUPE_OK && i < 3; i++) {
        const void *count;
        troupe_future *future = troupe_invoke(cluster, counter, "bump", NULL, 0);
        status = troupe_get(cluster, future, 60000, &count, NULL);
        if (status == TROUPE_OK)
            printf("%lld\n", (long long)*(const int64_t *)count);
        troupe_release(cluster, future);
    }

    if (status != TROUPE_OK)
        fprintf(stderr, "%s\n", troupe_error(cluster));
    troupe_disconnect(cluster);
    return status != TROUPE_OK;
}

/* Starts a parameter server and its workers, in a placement group. usage: descend parameter_server.so */
#include <troupe/cluster.h>

#include <stdio.h>

enum { WORKERS = 2 };

static troupe_status descend(troupe_cluster *cluster, const char *plugin)
{
    troupe_id group, server, worker;
    if (troupe_reserve(cluster, &(troupe_group_spec){.seats = WORKERS, .cpus = 1, .placement = "spread"},
                       &group) != TROUPE_OK ||
        troupe_spawn(cluster, &(troupe_actor_spec){.plugin = plugin, .name = "weights"}, &server) !=
            TROUPE_OK)
        return TROUPE_FAILED;

    troupe_future *futures[WORKERS];
    for (int share = 0; share < WORKERS; share++) {
        if (troupe_spawn(cluster, &(troupe_actor_spec){.plugin = plugin, .cpus = 1, .group = group},
                         &worker) != TROUPE_OK)
            return TROUPE_FAILED;
        futures[share] = troupe_invoke(cluster, worker, "work", &share, sizeof share);
    }

    for (size_t left = WORKERS, done; left > 0; left--) {
        if (troupe_wait_any(cluster, futures, WORKERS, 120000, &done) != TROUPE_OK ||
            troupe_get(cluster, futures[done], 0, NULL, NULL) != TROUPE_OK)
            return TROUPE_FAILED;
        troupe_release(cluster, futures[done]);
        futures[done] = NULL;
    }

    const void *weights;
    troupe_status status =
        troupe_get(cluster, troupe_invoke(cluster, server, "push", NULL, 0), 60000, &weights, NULL);
    if (status == TROUPE_OK)
        printf("y = %.2f x %+.2f\n", ((const double *)weights)[0], ((const double *)weights)[1]);
    return status;
}

int main(int argc, char **argv)
{
    char error[1024] = "usage: descend parameter_server.so";
    troupe_cluster *cluster = argc == 2 ? troupe_connect(NULL, error, sizeof error) : NULL;
    if (!cluster) {
        fprintf(stderr, "%s\n", error);
        return 2;
    }

    troupe_status status = descend(cluster, argv[1]);
    if (status != TROUPE_OK)
        fprintf(stderr, "%s\n", troupe_error(cluster));
    troupe_disconnect(cluster); /* which ends the actors and the group */
    return status != TROUPE_OK;
}

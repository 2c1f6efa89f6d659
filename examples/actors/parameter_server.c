/* Asynchronous SGD on a line, y = slope x + intercept. One actor of this class serves the two weights, and
 * others work on shares of the samples and call it. descend.c starts them. */
#include <troupe/actor.h>

#include <stdlib.h>
#include <string.h>

enum { WEIGHTS = 2, ROUNDS = 300, SAMPLES = 16 };

static troupe_status create(void **self, troupe_options *options)
{
    *self = calloc(WEIGHTS, sizeof(double));
    return *self ? TROUPE_OK : troupe_fail(options, "out of memory");
}

static troupe_status destroy(void *self)
{
    free(self);
    return TROUPE_OK;
}

/* Takes a gradient, or nothing, and returns the weights. */
static troupe_status push(void *self, troupe_request *request)
{
    double *weights = self;
    const double *gradient = request->argument;
    for (size_t i = 0; request->size == WEIGHTS * sizeof *gradient && i < WEIGHTS; i++)
        weights[i] -= 0.1 * gradient[i];
    troupe_reply(request, weights, WEIGHTS * sizeof *weights);
    return TROUPE_OK;
}

/* The samples lie on y = 3 x - 1. */
static void differentiate(const double *weights, int share, double *gradient)
{
    gradient[0] = gradient[1] = 0;
    for (int i = 0; i < SAMPLES; i++) {
        double x = (i - 8 + share / 8.0) / 4, error = weights[0] * x + weights[1] - (3 * x - 1);
        gradient[0] += error * x / SAMPLES;
        gradient[1] += error / SAMPLES;
    }
}

/* Takes the number of its share. */
static troupe_status work(void *self, troupe_request *request)
{
    (void)self;
    troupe_cluster *cluster = troupe_own_cluster(request);
    troupe_id server;
    double gradient[WEIGHTS] = {0};
    troupe_status status = troupe_find(cluster, "weights", &server);
    for (int round = 0; status == TROUPE_OK && round < ROUNDS; round++) {
        const void *weights;
        troupe_future *future = troupe_invoke(cluster, server, "push", gradient, sizeof gradient);
        status = troupe_get(cluster, future, 60000, &weights, NULL);
        if (status == TROUPE_OK)
            differentiate(weights, *(const int *)request->argument, gradient);
        troupe_release(cluster, future);
    }
    return status == TROUPE_OK ? status : troupe_fail(request, "%s", troupe_error(cluster));
}

TROUPE_ACTOR("parameter_server", TROUPE_HOOK(create, create), TROUPE_HOOK(destroy, destroy),
             TROUPE_METHOD("push", push), TROUPE_METHOD("work", work));

/* An actor that counts, from the option `start`. */
#include <troupe/actor.h>

#include <stdlib.h>

static troupe_status create(void **self, troupe_options *options)
{
    int64_t *count = *self = malloc(sizeof *count);
    if (!count)
        return troupe_fail(options, "out of memory");
    *count = troupe_option_integer(options, "start", 0, 0, INT32_MAX);
    return TROUPE_OK;
}

static troupe_status destroy(void *self)
{
    free(self);
    return TROUPE_OK;
}

static troupe_status bump(void *self, troupe_request *request)
{
    int64_t *count = self;
    ++*count;
    troupe_reply(request, count, sizeof *count);
    return TROUPE_OK;
}

TROUPE_ACTOR("counter", TROUPE_HOOK(create, create), TROUPE_HOOK(destroy, destroy),
             TROUPE_METHOD("bump", bump));

/* An actor for actor_stories.c. */
#include <troupe/actor.h>

#include <semaphore.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

struct toy {
    sem_t interrupted;
    int64_t count;
};

static troupe_status create(void **self, troupe_options *options)
{
    struct toy *toy = *self = calloc(1, sizeof *toy);
    return toy && sem_init(&toy->interrupted, 0, 0) == 0 ? TROUPE_OK : troupe_fail(options, "out of memory");
}

static troupe_status destroy(void *self)
{
    free(self);
    return TROUPE_OK;
}

static troupe_status interrupt(void *self, const void *note, size_t size)
{
    (void)note, (void)size;
    sem_post(&((struct toy *)self)->interrupted);
    return TROUPE_OK;
}

static troupe_status block(void *self, troupe_request *request)
{
    (void)request;
    while (sem_wait(&((struct toy *)self)->interrupted) != 0)
        continue;
    return TROUPE_OK;
}

static troupe_status bump(void *self, troupe_request *request)
{
    troupe_reply(request, &(int64_t){++((struct toy *)self)->count}, sizeof(int64_t));
    return TROUPE_OK;
}

static troupe_status echo(void *self, troupe_request *request)
{
    (void)self;
    troupe_reply(request, request->argument, request->size);
    return TROUPE_OK;
}

static troupe_status refuse(void *self, troupe_request *request)
{
    (void)self;
    return troupe_fail(request, "not with %s", (const char *)request->argument);
}

static troupe_status crash(void *self, troupe_request *request)
{
    (void)self, (void)request;
    abort();
}

TROUPE_ACTOR("toy", TROUPE_HOOK(create, create), TROUPE_HOOK(destroy, destroy),
             TROUPE_HOOK(interrupt, interrupt), TROUPE_METHOD("block", block), TROUPE_METHOD("bump", bump),
             TROUPE_METHOD("echo", echo), TROUPE_METHOD("refuse", refuse), TROUPE_METHOD("crash", crash));

#include "worker/model/guest.h"

#include "base/crash_context.h"
#include "base/memory.h"
#include "plugins/loader/call_result.h"

#include <string.h>

static const struct guest *admitted;

struct visit {
    troupe_call call;
    struct call_result call_result;
};

static void fail(troupe_call *call, const char *format, va_list arguments)
{
    call_result_vfail(&CONTAINER_OF(call, struct visit, call)->call_result, format, arguments);
}

void troupe_guest_fail(troupe_call *call, const char *message)
{
    troupe_fail_(call, "%s", message);
}

enum status guest_admit(const struct guest *guest, struct error *err)
{
    if (guest->size != sizeof *guest + sizeof(struct cargo) + sizeof(struct scene))
        return error_set(err, STATUS_INVALID,
                         "the Python package and its executor.so are of different releases");
    admitted = guest;
    return STATUS_OK;
}

enum status guest_open(const JobSpec *job, struct cargo *out, struct error *err)
{
    if (!admitted)
        return error_set(err, STATUS_FAILED, "a Python job needs a Python process");

    struct visit visit = {.call = {fail}};
    crash_context_enter("Python", "open");
    troupe_status returned = admitted->open(&visit.call, job->python->bundle,
                                            strcmp(job->device, "cuda") == 0, (int)job->resources->cpus, out);
    crash_context_leave();
    return call_result_take(&visit.call_result, returned, err);
}

enum status guest_get_param_groups(const struct cargo *cargo, struct param_group *groups, struct error *err)
{
    if (cargo->group_count == 0)
        return STATUS_OK;
    struct visit visit = {.call = {fail}};
    return call_result_take(&visit.call_result, admitted->tune(&visit.call, groups), err);
}

enum status guest_list_extras(const struct extra **out, size_t *count, struct error *err)
{
    *count = 0;
    struct visit visit = {.call = {fail}};
    return admitted
               ? call_result_take(&visit.call_result, admitted->list_extras(&visit.call, out, count), err)
               : STATUS_OK;
}

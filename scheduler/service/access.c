#include "scheduler/service/access.h"

#include "rpc/proto/message.h"
#include "scheduler/dispatch/info.h"
#include "scheduler/state/token.h"

#include <string.h>

const StoredOwner *call_owner(const struct scheduler *scheduler, const struct stream *stream)
{
    return scheduler->owners[stream_principal(stream).owner];
}

bool call_sees_all(const struct scheduler *scheduler, const struct stream *stream)
{
    return !stream_principal(stream).job && call_owner(scheduler, stream)->is_administrator;
}

enum status call_look_up_job(struct scheduler *scheduler, const struct stream *stream, uint32_t id,
                             JobUpdate **out, struct error *err)
{
    JobUpdate *update = NULL;
    enum status status = stream_principal(stream).roles == ROLE_WORKER
                             ? error_set(err, STATUS_FAILED, OUT_OF_SCOPE)
                             : job_look_up(scheduler, id, &update, err);
    if (status == STATUS_OK && !call_sees_all(scheduler, stream) &&
        strcmp(update->info->owner, call_owner(scheduler, stream)->name) != 0)
        status = error_set(err, STATUS_FAILED, "job %u belongs to another owner", id);

    if (out)
        *out = status == STATUS_OK ? update : NULL;
    if (!out || status != STATUS_OK)
        message_free(update);
    return status;
}

bool call_is_from_worker(const struct stream *stream, uint32_t job)
{
    struct principal principal = stream_principal(stream);
    return !principal.roles || (principal.job && principal.job == job);
}

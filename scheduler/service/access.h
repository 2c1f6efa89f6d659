/* What a call may reach, once its route has let it in. A job is for its owner and for administrators. */
#pragma once

#include "rpc/transport/stream.h"
#include "scheduler/state/job.h"

/* With an administrator's token, or with that of their link to the dashboard. */
bool call_sees_all(const struct scheduler *scheduler, const struct stream *stream);

/* Whom it is made for. */
const StoredOwner *call_owner(const struct scheduler *scheduler, const struct stream *stream);

/* As job_look_up, for a job that the caller may see. `out` may be NULL. */
enum status call_look_up_job(struct scheduler *scheduler, const struct stream *stream, uint32_t id,
                             JobUpdate **out, struct error *err);

/* Whether its token is that job's own, or an administrator's. */
bool call_is_from_worker(const struct stream *stream, uint32_t job);

/* The environment of a worker's process. */
#pragma once

#include "base/string_list.h"
#include "rpc/proto/scheduler.pb-c.h"
#include "worker/node/agent.h"

/* Appends what differs from the agent's own, as struct launch takes it. `folder` and `scratch` may be NULL.
 */
enum status environment_describe(const struct agent_settings *node, const SpawnOrder *order,
                                 const char *folder, const char *scratch, struct strings *out,
                                 struct error *err);

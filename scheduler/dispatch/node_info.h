/* A node, as clients are shown it. */
#pragma once

#include "scheduler/state/node.h"

#define EVERY_OWNER UINT32_MAX

/* It quotes the errors of that owner's jobs alone. The caller calls message_free. */
NodeInfo *node_get_info(const struct scheduler *scheduler, uint32_t index, uint32_t owner);

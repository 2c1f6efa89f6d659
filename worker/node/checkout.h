/* Makes a working directory hold what the scheduler says that it should: the job's uploads, and what it has
 * written since, on any node. */
#pragma once

#include "rpc/client/client.h"
#include "worker/node/folder_index.h"
#include "worker/node/work_folder.h"

/* `index` says what is there from an earlier attempt, and is of no more use afterwards.
 * STATUS_BROKEN means that the scheduler is away. */
enum status checkout(struct client *client, const struct work_folder *work, const FileOrigin *origin,
                     const struct folder_index *index, struct error *err);

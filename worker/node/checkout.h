/* Makes a working directory hold what the scheduler says that it should: the job's uploads, and what it has
 * written since, on any node. */
#pragma once

#include "rpc/client/client.h"
#include "worker/node/folder_index.h"
#include "worker/node/work_folder.h"

/* The job's folders must exist. `index` describes what an earlier attempt left there, and is out of date
 * afterwards. STATUS_BROKEN means that the scheduler is unreachable. */
enum status checkout(struct client *client, const struct work_folder *work, const FileOrigin *origin,
                     const struct folder_index *index, struct error *err);

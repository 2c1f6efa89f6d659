/* Returns a working directory's pending files to the scheduler, as one change.
 *
 * A file goes as whole only if nobody had it open before it was read and it is the same afterwards. A removal
 * goes only beside all that was written before it, which may be its successor. So does a small file, which
 * may name that successor. */
#pragma once

#include "rpc/client/client.h"
#include "worker/node/open_files.h"

struct returning {
    struct client *client;
    const FileOrigin *origin;
    struct folder_index *index;
    struct open_files *open_files;
    const char *scratch; /* a folder on the same disk */
    bool is_final;       /* no process is left, so nothing waits for a better moment */

    /* What became of it. The caller frees the names. */
    struct error failure;   /* about the first file that could not be returned; empty if none */
    struct strings cut_off; /* in a final one: unfinished files that have a whole copy too */
};

/* Whether any pending file is due. */
bool returning_is_due(const struct folder_index *index);

/* STATUS_BROKEN means that the scheduler is away. After any failure of the call, all are still pending. */
enum status returning_run(struct returning *returning, struct error *err);

/* The time before which every change is with the scheduler, if that is earlier than `began`. */
int64_t returning_horizon(const struct folder_index *index, int64_t began);

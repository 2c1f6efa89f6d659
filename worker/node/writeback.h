/* Writes a working directory's pending files back to the scheduler, as one change, with the ReturnFiles call.
 *
 * A file is sent as finished only if no process had it open before it was read, and it is unchanged
 * afterwards. A removal is sent only together with every file written before it, since one of those may
 * replace the removed file. The same holds for a small file, which may name such a file, as a "latest"
 * pointer names a checkpoint. */
#pragma once

#include "rpc/client/client.h"
#include "worker/node/open_files.h"

struct writeback {
    struct client *client;
    const FileOrigin *origin;
    struct folder_index *index;
    struct open_files *open_files;
    const char *scratch; /* a folder on the same disk */
    bool is_final;       /* no process is left, so nothing waits for a better moment */

    /* The results. The caller frees the names. */
    struct error failure;   /* about the first file that could not be sent; empty if none */
    struct strings cut_off; /* if final: unfinished files that have a finished version too */
};

/* Whether any pending file is due. */
bool writeback_is_due(const struct folder_index *index);

/* STATUS_BROKEN means that the scheduler is unreachable. After any failure of the call, all the files are
 * still pending. */
enum status writeback_run(struct writeback *writeback, struct error *err);

/* The time before which every change is with the scheduler, if that is earlier than `began`. */
int64_t writeback_horizon(const struct folder_index *index, int64_t began);

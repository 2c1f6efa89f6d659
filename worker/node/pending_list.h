/* The list of a kept working directory's pending files, which lets a later agent write them back. Times
 * alone would not show what was removed, or what lies in a folder that was renamed.
 *
 * This is a stored format. The entry "." has the attempt and the rank. Each other entry names a pending file,
 * with the mode of the scheduler's copy, or 0 if it has none, and says whether our copy was cut off. */
#pragma once

#include "rpc/proto/files.pb-c.h"
#include "worker/node/open_files.h"

/* Call it once no process of the job is left. The caller calls message_free. */
FileList *pending_list_create(const FileOrigin *origin, struct folder_index *index,
                              struct open_files *open_files);

/* Restores what the list at `path` says. With no list, it sets origin->is_unclassified. */
void pending_list_read(const char *path, FileOrigin *origin, struct folder_index *index,
                       struct open_files *open_files);

/* The local files that a job's requirements name. uv parses requirements, and reports what is wrong with
 * them. This only finds the paths, for `submit` to upload and for a node to tell when they have changed. */
#pragma once

#include "base/string_list.h"
#include "base/text.h"

/* A zeroed one is empty. */
struct requirements_scan {
    const char *folder; /* that uv runs in; borrowed */

    /* Those that exist, relative to `folder` or absolute. A path that is relative to the file that names it
     * begins with that file's folder. */
    struct strings paths;

    struct text text; /* all that was read, in UTF-8, with each ${NAME} replaced */
};

/* Each follows -r and -c. The file itself is among the paths. */
void requirements_scan_file(struct requirements_scan *scan, const char *path);
void requirements_scan_lines(struct requirements_scan *scan, const char *lines);

void requirements_scan_free(struct requirements_scan *scan);

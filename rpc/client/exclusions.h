/* What is left out when a whole folder is uploaded. A path that the job names itself never is. */
#pragma once

#include "base/error.h"
#include "base/string_list.h"
#include "base/string_map.h"

#include <stdbool.h>
#include <sys/stat.h>

/* Zeroed but for `token`, it is ready. */
struct exclusions {
    const char *token;         /* of the cluster */
    struct string_map ignored; /* by git: real paths */
    bool has_git_failed;       /* where it seemed to have no rules; ask again at any .gitignore */
    struct strings left_out;   /* a name and then its reason, for each */
};

/* Learns what git ignores in a folder, given by its real path. It need not be in a repository. */
enum status exclusions_ask_git(struct exclusions *exclusions, const char *folder, struct error *err);

/* Whether to leave out what lies at `path`, which is `name` to the user. Of a link to a file, `info` is the
 * file's. */
bool exclusions_apply(struct exclusions *exclusions, const char *path, const char *name,
                      const struct stat *info);

/* Tells the user on stderr what was left out and is not among the `uploaded` names after all, and frees it.
 */
void exclusions_report(struct exclusions *exclusions, const struct string_map *uploaded);

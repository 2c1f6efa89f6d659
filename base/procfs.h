/* What /proc says of other processes. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <sys/stat.h>
#include <sys/types.h>

struct process_info {
    pid_t pid, parent;
    enum {
        PROCESS_ALIVE,
        PROCESS_DYING, /* its files may be open still, but are no longer shown */
        PROCESS_DEAD,
    } state;
};

/* In the order of their ids. The caller frees the items. */
struct process_list {
    struct process_info *items;
    size_t count;
};

struct process_list procfs_list_descendants(const pid_t *ancestors, size_t count);

/* NULL if the process is not in the list. */
const struct process_info *process_list_find(const struct process_list *list, pid_t pid);

/* A whole process's includes that of the children that it has waited for. */
struct process_usage {
    int64_t cpu_ms;
    int64_t bytes; /* read and written, through files, pipes and some sockets */
};

/* Of one of the process's threads, or with 0 of all. Zeros if it is gone. */
struct process_usage procfs_usage(pid_t pid, pid_t thread);

/* Gets a file's path without the prefix, and the flags that it was opened with. */
typedef void procfs_visitor(void *context, pid_t pid, const char *name, int flags);

/* Visits each regular file that the process has open for writing, and whose real path begins with `prefix`.
 */
void procfs_visit_written_files(pid_t pid, const char *prefix, procfs_visitor *visit, void *context);

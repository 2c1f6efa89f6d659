/* What /proc says of other processes. */
#pragma once

#include <stdbool.h>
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

/* Whether it is below that ancestor, by way of processes in the list. */
bool process_descends(const struct process_list *list, const struct process_info *process, pid_t ancestor);

/* The bytes of RAM that a process has, apart from the files that it maps. The first counts in full the pages
 * that it shares. The second counts only its part of them, and is slow: it visits every page. */
int64_t procfs_resident_memory(pid_t pid);
int64_t procfs_proportional_memory(pid_t pid);

/* What one thread has read and written, through files, pipes and some sockets. With a `thread` of 0 it is the
 * whole process, and the children that it has waited for. 0 if it is gone. */
int64_t procfs_bytes_moved(pid_t pid, pid_t thread);

/* Gets a file's path without the prefix, and the flags that it was opened with. */
typedef void procfs_visitor(void *context, pid_t pid, const char *name, int flags);

/* Visits each regular file that the process has open for writing, and whose real path begins with `prefix`.
 */
void procfs_visit_written_files(pid_t pid, const char *prefix, procfs_visitor *visit, void *context);

#include "base/procfs.h"

#include "base/file.h"
#include "base/memory.h"

#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The fields of /proc/PID/stat are numbered as in proc(5), and the flag is the kernel's PF_EXITING. */
enum { FIELD_PARENT = 4, FIELD_FLAGS = 9, FIELD_THREADS = 20, FLAG_EXITING = 4 };

static bool read_process(pid_t pid, struct process_info *out)
{
    char path[32], line[1024] = "";
    snprintf(path, sizeof path, "/proc/%d/stat", pid);
    file_read_at(path, 0, line, sizeof line - 1);
    char *rest = strrchr(line, ')'); /* ends the process's name, which may hold anything */
    if (!rest || strlen(rest) < strlen(") S "))
        return false;

    bool is_zombie = rest[2] == 'Z' || rest[2] == 'X';
    long long fields[FIELD_THREADS + 1];
    rest += strlen(") S");
    for (int i = FIELD_PARENT; i <= FIELD_THREADS; i++)
        fields[i] = strtoll(rest, &rest, 10);

    bool has_exited = is_zombie && fields[FIELD_THREADS] <= 1;
    *out = (struct process_info){pid, (pid_t)fields[FIELD_PARENT],
                                 has_exited                           ? PROCESS_DEAD
                                 : fields[FIELD_FLAGS] & FLAG_EXITING ? PROCESS_DYING
                                                                      : PROCESS_ALIVE};
    return true;
}

static int by_pid(const void *a, const void *b)
{
    return ((const struct process_info *)a)->pid - ((const struct process_info *)b)->pid;
}

const struct process_info *process_list_find(const struct process_list *list, pid_t pid)
{
    return list->count == 0 ? NULL
                            : bsearch(&(struct process_info){.pid = pid}, list->items, list->count,
                                      sizeof *list->items, by_pid);
}

static bool descends(const struct process_list *all, const struct process_info *process,
                     const pid_t *ancestors, size_t count)
{
    for (size_t depth = 0; process && depth < all->count; depth++) { /* reused ids could make a cycle */
        for (size_t i = 0; i < count; i++)
            if (process->parent == ancestors[i])
                return true;
        process = process_list_find(all, process->parent);
    }
    return false;
}

bool process_descends(const struct process_list *list, const struct process_info *process, pid_t ancestor)
{
    return descends(list, process, &ancestor, 1);
}

struct process_list procfs_list_descendants(const pid_t *ancestors, size_t count)
{
    struct process_list all = {0}, found = {0};
    DIR *entries = opendir("/proc");
    for (const struct dirent *entry; entries && (entry = readdir(entries));) {
        struct process_info process;
        pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        if (pid > 0 && read_process(pid, &process))
            *APPEND(all.items, all.count) = process;
    }
    if (entries)
        closedir(entries);
    if (all.items)
        qsort(all.items, all.count, sizeof *all.items, by_pid);

    for (size_t i = 0; i < all.count; i++)
        if (descends(&all, &all.items[i], ancestors, count))
            *APPEND(found.items, found.count) = all.items[i];
    free(all.items);
    return found;
}

static int64_t count_after(const char *lines, const char *label)
{
    const char *found = strstr(lines, label);
    return found ? strtoll(found + strlen(label), NULL, 10) : 0;
}

/* The first count of KiB, less the second. */
static int64_t read_memory(pid_t pid, const char *file, const char *all, const char *of_files)
{
    char path[48], lines[8192] = "";
    snprintf(path, sizeof path, "/proc/%d/%s", pid, file);
    file_read_at(path, 0, lines, sizeof lines - 1);
    return 1024 * (count_after(lines, all) - count_after(lines, of_files));
}

int64_t procfs_resident_memory(pid_t pid)
{
    return read_memory(pid, "status", "\nVmRSS:", "\nRssFile:");
}

int64_t procfs_proportional_memory(pid_t pid)
{
    return read_memory(pid, "smaps_rollup", "\nPss:", "\nPss_File:");
}

int64_t procfs_bytes_moved(pid_t pid, pid_t thread)
{
    char path[48], lines[512] = "";
    snprintf(path, sizeof path, "/proc/%d/io", pid);
    if (thread)
        snprintf(path, sizeof path, "/proc/%d/task/%d/io", pid, thread);
    file_read_at(path, 0, lines, sizeof lines - 1);
    return count_after(lines, "rchar:") + count_after(lines, "wchar:");
}

static int read_flags(pid_t pid, const char *fd)
{
    char path[32 + NAME_MAX], lines[256] = "";
    snprintf(path, sizeof path, "/proc/%d/fdinfo/%s", pid, fd);
    file_read_at(path, 0, lines, sizeof lines - 1);
    const char *flags = strstr(lines, "flags:");
    return flags ? (int)strtol(flags + strlen("flags:"), NULL, 8) : O_RDONLY;
}

void procfs_visit_written_files(pid_t pid, const char *prefix, procfs_visitor *visit, void *context)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "/proc/%d/fd", pid);
    DIR *entries = opendir(path);
    for (const struct dirent *entry; entries && (entry = readdir(entries));) {
        ssize_t length = readlinkat(dirfd(entries), entry->d_name, path, sizeof path - 1);
        path[length > 0 ? length : 0] = '\0';
        if (strncmp(path, prefix, strlen(prefix)) != 0)
            continue;

        struct stat info;
        int flags = read_flags(pid, entry->d_name);
        if ((flags & O_ACCMODE) != O_RDONLY && fstatat(dirfd(entries), entry->d_name, &info, 0) == 0 &&
            S_ISREG(info.st_mode) && info.st_nlink > 0)
            visit(context, pid, path + strlen(prefix), flags);
    }
    if (entries)
        closedir(entries);
}

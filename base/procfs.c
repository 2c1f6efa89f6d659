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
enum {
    FIELD_PARENT = 4,
    FIELD_FLAGS = 9,
    FIELD_USER_TIME = 14,
    FIELD_CHILDREN_SYSTEM_TIME = 17,
    FIELD_THREADS = 20
};
enum { FLAG_EXITING = 4 };

struct stat_fields {
    char state; /* 0 if the process is gone */
    long long numbers[FIELD_THREADS + 1];
};

static struct stat_fields read_stat(const char *folder)
{
    struct stat_fields fields = {0};
    char path[64], line[1024] = "";
    snprintf(path, sizeof path, "%s/stat", folder);
    file_read_at(path, 0, line, sizeof line - 1);
    char *rest = strrchr(line, ')'); /* ends the process's name, which may hold anything */
    if (!rest || strlen(rest) < strlen(") S "))
        return fields;

    fields.state = rest[2];
    rest += strlen(") S");
    for (int i = FIELD_PARENT; i <= FIELD_THREADS; i++)
        fields.numbers[i] = strtoll(rest, &rest, 10);
    return fields;
}

static bool read_process(pid_t pid, struct process_info *out)
{
    char folder[32];
    snprintf(folder, sizeof folder, "/proc/%d", pid);
    struct stat_fields fields = read_stat(folder);
    bool has_exited = (fields.state == 'Z' || fields.state == 'X') && fields.numbers[FIELD_THREADS] <= 1;
    *out = (struct process_info){pid, (pid_t)fields.numbers[FIELD_PARENT],
                                 has_exited                                   ? PROCESS_DEAD
                                 : fields.numbers[FIELD_FLAGS] & FLAG_EXITING ? PROCESS_DYING
                                                                              : PROCESS_ALIVE};
    return fields.state != 0;
}

static int64_t count_after(const char *lines, const char *label)
{
    const char *found = strstr(lines, label);
    return found ? strtoll(found + strlen(label), NULL, 10) : 0;
}

struct process_usage procfs_usage(pid_t pid, pid_t thread)
{
    char folder[40], path[64], io[512] = "";
    snprintf(folder, sizeof folder, thread ? "/proc/%d/task/%d" : "/proc/%d", pid, thread);
    snprintf(path, sizeof path, "%s/io", folder);
    file_read_at(path, 0, io, sizeof io - 1);

    struct stat_fields fields = read_stat(folder);
    int64_t ticks = 0;
    for (int i = FIELD_USER_TIME; i <= (thread ? FIELD_USER_TIME + 1 : FIELD_CHILDREN_SYSTEM_TIME); i++)
        ticks += fields.numbers[i];
    return (struct process_usage){ticks * 1000 / sysconf(_SC_CLK_TCK),
                                  count_after(io, "rchar:") + count_after(io, "wchar:")};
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

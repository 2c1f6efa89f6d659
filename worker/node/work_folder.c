#include "worker/node/work_folder.h"

#include "base/fault.h"
#include "base/file.h"
#include "rpc/files/entry.h"
#include "rpc/files/list_file.h"
#include "rpc/files/receiver.h"
#include "rpc/proto/message.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MARKER_FILE "troupe-node" /* this file also stops a client from uploading the folder */
#define SUBFOLDERS "cache|jobs|marks|kept|scratch|homes"

enum { MAX_TEMPORARY_FOLDERS = 4096, PASSABLE = S_IRWXU | S_IXGRP | S_IXOTH };

static char *numbered(const char *folder, uint32_t job)
{
    return string_format("%s/%u", folder, job);
}

char *work_folder_job(const struct work_folder *work, uint32_t job)
{
    return numbered(work->jobs, job);
}

char *work_folder_scratch(const struct work_folder *work, uint32_t job)
{
    return numbered(work->scratch, job);
}

static bool holds_only_ours(const char *root)
{
    return folder_count(root, "!(" SUBFOLDERS "|" MARKER_FILE ")") == 0;
}

void work_folder_let_users_in(const struct work_folder *work)
{
    const char *folders[] = {work->jobs, work->kept, work->scratch, work->homes};
    for (size_t i = 0; i < COUNT_OF(folders); i++)
        chmod(folders[i], PASSABLE);
    if (holds_only_ours(work->root))
        chmod(work->root, PASSABLE);
}

enum status work_folder_prepare(const struct work_folder *work, uint32_t job, const struct account *account,
                                struct error *err)
{
    char *folder = work_folder_job(work, job), *scratch = work_folder_scratch(work, job);
    struct file_access access = file_access_suspend();
    enum status status = folder_give(folder, account, err);
    if (status == STATUS_OK)
        status = folder_give(scratch, account, err);
    file_access_resume(access);
    free(scratch);
    free(folder);
    return status;
}

enum status work_folder_write_mark(const struct work_folder *work, const char *path, int64_t time,
                                   struct error *err)
{
    struct file_access access = file_access_suspend();
    enum status status =
        path_exists(path) ? STATUS_OK : file_create(path, work->mark, strlen(work->mark), false, err);
    struct timespec date = {time / 1000000000, time % 1000000000};
    if (status == STATUS_OK && utimensat(AT_FDCWD, path, (struct timespec[]){date, date}, 0) != 0)
        status = error_set_errno(err, STATUS_FAILED, "write %s", path);
    file_access_resume(access);
    return status;
}

bool work_folder_read_mark(const struct work_folder *work, const char *path, int64_t *time)
{
    struct stat info;
    char found[sizeof work->mark] = "";
    file_read_at(path, 0, found, sizeof found - 1);
    if (strcmp(found, work->mark) != 0 || stat(path, &info) != 0)
        return false;
    *time = timespec_nanoseconds(info.st_mtim);
    return true;
}

enum status work_folder_mark(const struct work_folder *work, uint32_t job, int64_t time, struct error *err)
{
    char *path = numbered(work->marks, job);
    enum status status = work_folder_write_mark(work, path, time, err);
    free(path);
    return status;
}

void work_folder_mark_finished(const struct work_folder *work, const ActorId *worker, bool is_marked)
{
    char *path = string_format("%s/%u-%u", work->marks, worker->job, worker->worker);
    if (is_marked)
        work_folder_write_mark(work, path, 0, &(struct error){0});
    else
        unlink(path);
    free(path);
}

/* If the disk is too full for a new folder, the files stay where they are until the agent restarts. */
char *work_folder_keep(const struct work_folder *work, uint32_t job, FileList *pending)
{
    char *folder = work_folder_job(work, job), *mark = numbered(work->marks, job);
    char *kept = string_format("%s/%u-XXXXXX", work->kept, job);
    struct file_access access = file_access_suspend();
    bool has_folder = mkdtemp(kept) != NULL;
    char *files = path_join(kept, WORK_KEPT_FILES), *kept_mark = path_join(kept, WORK_KEPT_MARK);
    char *list = path_join(kept, WORK_KEPT_PENDING);
    if (has_folder && pending)
        list_file_append(list, pending, &(struct error){0}); /* without the list, no file is trusted */
    bool is_moved = has_folder && rename(folder, files) == 0;
    if (is_moved)
        rename(mark, kept_mark);
    file_access_resume(access);

    free(is_moved ? folder : files);
    free(list);
    free(kept_mark);
    free(kept);
    free(mark);
    return is_moved ? files : folder;
}

void work_folder_remove(const struct work_folder *work, uint32_t job)
{
    FAULT_POINT("remove");
    char *paths[] = {work_folder_job(work, job), numbered(work->marks, job), work_folder_scratch(work, job)};
    struct file_access access = file_access_suspend();
    for (size_t i = 0; i < COUNT_OF(paths); i++) {
        path_remove(paths[i]);
        free(paths[i]);
    }
    file_access_resume(access);
}

static void recover_earlier_work(struct work_folder *work)
{
    struct strings names = {0};
    folder_list(work->marks, "+([0-9])-+([0-9])", &names);
    for (size_t i = 0; i < names.count; i++) {
        char *path = path_join(work->marks, names.items[i]), *rest;
        if (work_folder_read_mark(work, path, &(int64_t){0})) {
            ActorId *id = *APPEND(work->finished, work->finished_count) =
                message_create(&actor_id__descriptor);
            id->job = (uint32_t)strtoul(names.items[i], &rest, 10);
            id->worker = (uint32_t)strtoul(rest + 1, NULL, 10);
        }
        free(path);
    }
    strings_free(&names);

    folder_list(work->jobs, "+([0-9])", &names);
    for (size_t i = 0; i < names.count; i++)
        free(work_folder_keep(work, (uint32_t)strtoul(names.items[i], NULL, 10), NULL));
    strings_free(&names);
    folder_remove_matching(work->scratch, "*");
    receiver_sweep(work->cache);
}

/* The root is made private only if it holds nothing but our files. Our subfolders always are. */
static enum status claim(const char *root, struct error *err)
{
    enum status status = folder_create_private(root, err);
    if (status == STATUS_OK)
        status = folder_lock(root, "node", &(int){0}, err);
    if (status != STATUS_OK)
        return status;
    if (!folder_holds(root, MARKER_FILE) && folder_count(root, "@(" SUBFOLDERS ")") > 0)
        return error_set(
            err, STATUS_INVALID,
            "--work: %s has a jobs, cache, marks, kept, scratch or homes folder that is not a node's", root);

    char *marker = path_join(root, MARKER_FILE);
    if (holds_only_ours(root))
        chmod(root, S_IRWXU);
    if (!path_exists(marker))
        status = file_create(marker, "1\n", 2, false, err);
    free(marker);
    return status;
}

static enum status claim_temporary(char **root, struct error *err)
{
    enum status status = STATUS_INVALID;
    for (int slot = 0; status != STATUS_OK && slot < MAX_TEMPORARY_FOLDERS; slot++) {
        struct stat info;
        char *path = string_format("%s/troupe-node-%u-%d", path_temporary(), geteuid(), slot);
        free(*root);
        *root = path_absolute(path);
        free(path);
        status = folder_create_private(*root, err);
        if (status == STATUS_OK &&
            (lstat(*root, &info) != 0 || !S_ISDIR(info.st_mode) || info.st_uid != geteuid()))
            status = error_set(err, STATUS_INVALID, "%s belongs to another user", *root);
        if (status == STATUS_OK)
            status = claim(*root, err);
    }
    return status;
}

enum status work_folder_open(struct work_folder *work, const char *path, const struct contact *contact,
                             struct error *err)
{
    *work = (struct work_folder){.root = path ? path_absolute(path) : NULL};
    snprintf(work->mark, sizeof work->mark, "1 %s\n", digest_of(contact->certificate).hex);
    enum status status = path ? claim(work->root, err) : claim_temporary(&work->root, err);
    if (status != STATUS_OK)
        return status;

    work->is_temporary = !path;
    char **folders[] = {&work->cache, &work->jobs, &work->marks, &work->kept, &work->scratch, &work->homes};
    static const char *const names[] = {"cache", "jobs", "marks", "kept", "scratch", "homes"};
    for (size_t i = 0; i < COUNT_OF(folders); i++) {
        *folders[i] = path_join(work->root, names[i]);
        status = status == STATUS_OK ? folder_make_private(*folders[i], err) : status;
    }
    if (status == STATUS_OK)
        recover_earlier_work(work);
    return status;
}

void work_folder_close(struct work_folder *work)
{
    bool has_work =
        work->is_temporary && (folder_count(work->jobs, "*") + folder_count(work->kept, "*") > 0 ||
                               folder_count(work->marks, "*-*") > 0);
    if (has_work)
        fprintf(stderr, "%s is kept, because it has files of jobs that the scheduler may lack\n", work->root);
    else if (work->is_temporary)
        path_remove(work->root);

    for (size_t i = 0; i < work->finished_count; i++)
        message_free(work->finished[i]);
    void *parts[] = {work->root, work->cache,   work->jobs,  work->marks,
                     work->kept, work->scratch, work->homes, work->finished};
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        free(parts[i]);
}

#include "worker/node/isolation.h"

#include "base/file.h"
#include "base/memory.h"

#include <fcntl.h>
#include <grp.h>
#include <pthread.h>
#include <pwd.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

void isolation_prepare(void)
{
    struct strings open_files = {0};
    folder_list("/proc/self/fd", "*", &open_files);
    for (size_t i = 0; i < open_files.count; i++) {
        int fd = (int)strtol(open_files.items[i], NULL, 10);
        if (fd > STDERR_FILENO)
            fcntl(fd, F_SETFD, FD_CLOEXEC);
    }
    strings_free(&open_files);
}

static enum status invent_account(const struct agent_settings *node, const struct work_folder *work,
                                  const JobOwner *owner, struct account *out, struct error *err)
{
    uid_t uid = node->first_uid + owner->number - 1;
    if (getpwuid(uid) || getgrgid(uid))
        return error_set(
            err, STATUS_FAILED,
            "the id %u, which the jobs of %s would run as, is an account's or a group's here; give the "
            "node another --first-uid",
            uid, owner->name);

    *out = (struct account){string_copy(owner->name), path_join(work->homes, owner->name), uid, .gid = uid};
    return folder_give(out->home, out, err);
}

struct access_check {
    const struct account *account;
    const char *work, *cluster_file;
    bool reaches_work, reads_cluster_file;
};

static void *check_as_user(void *context)
{
    struct access_check *check = context;
    file_access_assume(check->account);
    int fd = open(check->cluster_file, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    check->reads_cluster_file = fd >= 0;
    if (fd >= 0)
        close(fd);

    struct stat info;
    check->reaches_work = stat(check->work, &info) == 0;
    return NULL;
}

/* On a thread of its own, since a change of rights would clear our parent-death signal. */
static enum status check_access(const struct agent_settings *node, const struct work_folder *work,
                                const struct account *account, struct error *err)
{
    struct access_check check = {account, work->homes, .cluster_file = node->cluster_file};
    pthread_t thread;
    if (pthread_create(&thread, NULL, check_as_user, &check) != 0)
        return error_set(err, STATUS_FAILED, "could not start a thread");
    pthread_join(thread, NULL);

    if (check.reads_cluster_file)
        return error_set(
            err, STATUS_FAILED,
            "its jobs could read the administrator's token in the node's %s; `chmod 600` that file",
            node->cluster_file);
    if (check.reaches_work)
        return STATUS_OK;

    error_format(err, "%s cannot be entered; give the node a --work folder that others can reach",
                 work->root);
    isolation_advise(account, err);
    return STATUS_FAILED;
}

enum status isolation_choose_account(const struct agent_settings *node, const struct work_folder *work,
                                     const JobOwner *owner, struct account *out, struct error *err)
{
    *out = (struct account){0};
    if (!owner || !node->first_uid)
        return STATUS_OK;

    work_folder_let_users_in(work);
    enum status status = *owner->unix_user ? account_look_up(owner->unix_user, out, err)
                                           : invent_account(node, work, owner, out, err);
    if (status == STATUS_OK && out->uid == 0)
        status = error_set(err, STATUS_FAILED, "the unix_user of %s is root", owner->name);
    return status == STATUS_OK ? check_access(node, work, out, err) : status;
}

void isolation_describe(const struct account *account, struct strings *env)
{
    strings_add(env, string_format("HOME=%s", account->home));
    strings_add(env, string_format("USER=%s", account->name));
    strings_add(env, string_format("LOGNAME=%s", account->name));

    /* These lead to root's own folders. */
    static const char *const unset[] = {"XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME",
                                        "XDG_STATE_HOME", "XDG_RUNTIME_DIR", "TMPDIR",
                                        "MAIL",           "SSH_AUTH_SOCK"};
    for (size_t i = 0; i < COUNT_OF(unset); i++)
        strings_add(env, string_copy(unset[i]));
}

void isolation_advise(const struct account *account, struct error *err)
{
    if (account)
        error_advise(err, "this job runs as the Unix user id %u, unless its node has --no-isolation",
                     account->uid);
}

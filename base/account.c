/* The C library's calls change every thread of a process. The kernel's own change only the caller. */
#include "base/account.h"

#include "base/folder.h"
#include "base/memory.h"
#include "base/text.h"

#include <grp.h>
#include <pwd.h>
#include <stdlib.h>
#include <sys/fsuid.h>
#include <sys/syscall.h>
#include <unistd.h>

enum status account_look_up(const char *name, struct account *out, struct error *err)
{
    char buffer[16 << 10];
    struct passwd entry, *user = NULL;
    getpwnam_r(name, &entry, buffer, sizeof buffer, &user);
    if (!user)
        return error_set(err, STATUS_FAILED, "this machine has no user %s", format_quoted(name).string);

    int count = 0;
    gid_t *groups = NULL;
    do
        groups = memory_resize(groups, ((size_t)count + 1) * sizeof *groups);
    while (getgrouplist(name, user->pw_gid, groups, &count) < 0);

    *out = (struct account){string_copy(name), string_copy(user->pw_dir), user->pw_uid, user->pw_gid, groups,
                            (size_t)count};
    return STATUS_OK;
}

void account_free(struct account *account)
{
    free(account->name);
    free(account->home);
    free(account->groups);
    *account = (struct account){0};
}

enum status folder_give(const char *path, const struct account *account, struct error *err)
{
    enum status status = folder_create_private(path, err);
    if (status == STATUS_OK && account && lchown(path, account->uid, account->gid) != 0)
        return error_set_errno(err, STATUS_FAILED, "give %s to the user id %u", path, account->uid);
    return status;
}

int account_become(const struct account *account)
{
    uid_t uid = account->uid;
    gid_t gid = account->gid;
    return syscall(SYS_setgroups, account->group_count, account->groups) == 0 &&
                   syscall(SYS_setresgid, gid, gid, gid) == 0 && syscall(SYS_setresuid, uid, uid, uid) == 0
               ? 0
               : -1;
}

/* The groups are never put back, since root has no use for its own. */
void file_access_assume(const struct account *account)
{
    if (account) {
        syscall(SYS_setgroups, account->group_count, account->groups);
        file_access_resume((struct file_access){account->uid, account->gid});
    }
}

struct file_access file_access_suspend(void)
{
    uid_t uid = (uid_t)setfsuid(geteuid());
    return (struct file_access){uid, (gid_t)setfsgid(getegid())};
}

void file_access_resume(struct file_access access)
{
    setfsgid(access.gid);
    setfsuid(access.uid);
}

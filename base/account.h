/* Unix accounts, for a process that runs as root and acts for others. */
#pragma once

#include "base/error.h"

#include <stddef.h>
#include <sys/types.h>

struct account {
    char *name, *home;
    uid_t uid;
    gid_t gid;
    gid_t *groups;
    size_t group_count;
};

/* From the machine's users. On success the caller calls account_free. */
enum status account_look_up(const char *name, struct account *out, struct error *err);
void account_free(struct account *account);

/* Creates a folder if need be, and makes it that user's alone. With no account, it is ours alone. */
enum status folder_give(const char *path, const struct account *account, struct error *err);

/* Makes this process that user's for good. Async-signal-safe. Returns -1 with errno on failure. */
int account_become(const struct account *account);

/* Has this thread alone open and create files as that user, who then cannot lead it by a link to any file
 * that is not theirs. Accepts NULL, and then does nothing. */
void file_access_assume(const struct account *account);

/* Has it use its process's own rights again, until the result is given to file_access_resume. Both do nothing
 * in a thread that has assumed no account. */
struct file_access {
    uid_t uid;
    gid_t gid;
};
struct file_access file_access_suspend(void);
void file_access_resume(struct file_access access);

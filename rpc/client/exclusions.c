#include "rpc/client/exclusions.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/process.h"
#include "rpc/client/cluster_file.h"

#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_SEARCHED_BYTES = 64 << 10, MAX_NAMED = 8 };

/* NULL if the folder is in no repository. */
static char *find_repository(const char *folder)
{
    char *root = string_copy(folder);
    while (!folder_holds(root, ".git")) {
        char *above = strcmp(root, "/") == 0 ? NULL : path_folder(root);
        free(root);
        if (!(root = above))
            break;
    }
    return root;
}

/* `git status` gives "!! PATH" for each, from the repository's root, and a folder's with a slash. */
static void note_ignored(struct exclusions *exclusions, const char *root, const struct text *status)
{
    for (size_t at = 0; at < status->length; at += strlen(status->data + at) + 1) {
        if (strncmp(status->data + at, "!! ", 3) != 0)
            continue;
        char *path = path_join(root, status->data + at + 3), *last = path + strlen(path) - 1;
        *last = *last == '/' ? '\0' : *last;
        string_map_put(&exclusions->ignored, path)->value = exclusions;
        free(path);
    }
}

enum status exclusions_ask_git(struct exclusions *exclusions, const char *folder, struct error *err)
{
    static const char *const command[] = {"git",
                                          "--no-optional-locks",
                                          "status",
                                          "--porcelain",
                                          "-z",
                                          "--no-renames",
                                          "--ignore-submodules",
                                          "--ignored=matching",
                                          "--untracked-files=all",
                                          "--",
                                          ".",
                                          NULL};
    char *root = find_repository(folder);
    if (!root)
        return STATUS_OK;

    struct text listing = {0};
    enum status status = process_capture(command, folder, &listing, err);
    if (status == STATUS_OK)
        note_ignored(exclusions, root, &listing);
    bool has_rules = folder_holds(folder, ".gitignore") || folder_holds(root, ".gitignore");
    text_free(&listing);
    free(root);
    exclusions->has_git_failed |= status != STATUS_OK;
    if (status == STATUS_OK || !has_rules)
        return STATUS_OK;

    error_prefix(err, "ask git what it ignores in %s", folder);
    error_advise(err, "mend that, or list what the job needs in `files`");
    return STATUS_INVALID;
}

/* Another cluster's file is as secret as this one's. */
static bool holds_token(const struct exclusions *exclusions, const char *path, const struct stat *info)
{
    struct error ignored;
    struct text bytes = {0};
    bool is_read = S_ISREG(info->st_mode) && info->st_size <= MAX_SEARCHED_BYTES &&
                   (size_t)info->st_size >= strlen(exclusions->token) &&
                   file_read(path, MAX_SEARCHED_BYTES, &bytes, &ignored) == STATUS_OK && bytes.data;
    bool holds_it =
        is_read && (memmem(bytes.data, bytes.length, exclusions->token, strlen(exclusions->token)) ||
                    (strstr(bytes.data, "CERTIFICATE-----") &&
                     cluster_file_read(path, &(struct contact){0}, &ignored) == STATUS_OK));
    text_free(&bytes);
    return holds_it;
}

static const char *reason_for_folder(const char *path, const char *base)
{
    if (folder_holds(path, "pyvenv.cfg") || folder_holds(path, "conda-meta"))
        return "a Python environment";
    if (folder_holds(path, "troupe.db") || folder_holds(path, "troupe-node"))
        return "a cluster's own folder";
    return strcmp(base, "runs") == 0 && !folder_holds(path, "__init__.py") ? "earlier results" : NULL;
}

static const char *reason_for(const struct exclusions *exclusions, const char *path, const struct stat *info)
{
    const char *base = basename(path);
    if (string_map_get(&exclusions->ignored, path))
        return "git ignores it";
    const char *reason = S_ISDIR(info->st_mode) ? reason_for_folder(path, base) : NULL;
    const char *secrets =
        S_ISDIR(info->st_mode) ? ".env?(s)" : "@(*.env|.envrc|.env[-._~]!(example|sample|template))";
    if (reason)
        return reason;
    if (strstr(base, ".env") && fnmatch(secrets, base, FNM_EXTMATCH) == 0)
        return "it may hold secrets";
    return holds_token(exclusions, path, info) ? "it holds a cluster's token" : NULL;
}

bool exclusions_apply(struct exclusions *exclusions, const char *path, const char *name,
                      const struct stat *info)
{
    if (strcmp(basename(path), ".git") == 0 || strcmp(basename(path), "__pycache__") == 0)
        return true;

    const char *reason = reason_for(exclusions, path, info);
    if (reason) {
        strings_add(&exclusions->left_out, string_copy(name));
        strings_add(&exclusions->left_out, string_copy(reason));
    }
    return reason != NULL;
}

void exclusions_report(struct exclusions *exclusions, const struct string_map *uploaded)
{
    struct text line = {0};
    size_t count = 0;
    char *const *words = exclusions->left_out.items;
    for (size_t i = 0; i < exclusions->left_out.count; i += 2)
        if (!string_map_get(uploaded, words[i]) && count++ < MAX_NAMED)
            text_printf(&line, "%s%s (%s)", count > 1 ? ", " : "", format_quoted(words[i]).string,
                        words[i + 1]);
    if (count > MAX_NAMED)
        text_printf(&line, " and %zu more", count - MAX_NAMED);
    if (count > 0)
        fprintf(stderr,
                "left out of the upload: %s; to send one, name it in `files`, as in files=[., NAME]\n",
                line.data);

    text_free(&line);
    strings_free(&exclusions->left_out);
    string_map_free(&exclusions->ignored, NULL);
}

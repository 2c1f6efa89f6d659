#include "rpc/client/packing.h"

#include "base/file.h"
#include "base/plugin_search.h"
#include "rpc/client/exclusions.h"
#include "rpc/files/blobs.h"
#include "rpc/files/entry.h"
#include "rpc/job/job.h"
#include "rpc/job/requirements.h"
#include "rpc/job/weights_files.h"
#include "rpc/proto/message.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct packing {
    Submission *submission;
    struct strings *paths;
    struct string_map names;
    struct exclusions exclusions;
    uint64_t bytes;
    enum status status;
    struct error *err;
};

/* A folder that is being added. */
struct packed_folder {
    struct packing *packing;
    const char *root; /* its real path */
    const char *name;
    bool uses_gitignore;
};

/* What lies outside the job's folder goes into a folder of its own. */
static char *name_on_node(const struct packing *packing, const char *path)
{
    const char *inner = path_below(packing->submission->spec->folder, path);
    while (inner && strncmp(inner, "./", 2) == 0)
        inner += 2;
    char *name = string_copy(inner && *inner ? inner : ".");
    for (char *end = name + strlen(name); end > name + 1 && end[-1] == '/';)
        *--end = '\0';
    if (inner && (strcmp(name, ".") == 0 || path_is_confined(name)))
        return name;

    free(name);
    const char *base = basename(path);
    return string_format(".outside/%zu/%s", packing->names.count, path_is_confined(base) ? base : "folder");
}

/* NULL if the name is taken, or a limit is passed. */
static FileEntry *add_entry(struct packing *packing, const char *path, const char *name,
                            const struct stat *info)
{
    if (packing->status != STATUS_OK || string_map_get(&packing->names, name))
        return NULL;
    packing->bytes += S_ISREG(info->st_mode) ? (uint64_t)info->st_size : 0;
    if (packing->names.count == BLOBS_MAX_FILES || packing->bytes > BLOBS_MAX_BYTES) {
        packing->status = error_set(
            packing->err, STATUS_INVALID,
            "%s: a job may upload %d files and %s in all; "
            "list what it needs in `files`, and name large data by an absolute path that the nodes have",
            path, BLOBS_MAX_FILES, format_bytes(BLOBS_MAX_BYTES).string);
        return NULL;
    }

    FileEntry *entry = entry_describe(name, path, info);
    *APPEND(packing->submission->files, packing->submission->n_files) = entry;
    string_map_put(&packing->names, name)->value = entry;
    strings_add(packing->paths, string_copy(path));
    return entry;
}

/* A link to an absolute path inside the folder would dangle on a node. */
static void make_relative(FileEntry *link, const char *name_in_folder, const char *target_in_folder)
{
    struct text target = {0};
    for (const char *c = name_in_folder; (c = strchr(c, '/')); c++)
        text_printf(&target, "../");
    text_printf(&target, "%s", target_in_folder);
    free(link->target);
    link->target = target.data;
}

/* A link is uploaded as a link, unless it leads to a file outside the folder. Then that file is uploaded
 * instead. */
static void add_link(const struct packed_folder *folder, const char *path, const char *inner,
                     const char *name, const struct stat *info)
{
    struct packing *packing = folder->packing;
    struct stat target_info;
    char *real = realpath(path, NULL);
    const char *inside = real ? path_below(folder->root, real) : NULL;
    bool leads_out = real && !inside && stat(real, &target_info) == 0;

    if (leads_out && S_ISREG(target_info.st_mode)) {
        if (!exclusions_apply(&packing->exclusions, real, name, &target_info))
            add_entry(packing, real, name, &target_info);
    } else {
        FileEntry *link = add_entry(packing, path, name, info);
        if (link && inside && *link->target == '/')
            make_relative(link, inner, inside);
        if (link && leads_out)
            fprintf(
                stderr,
                "%s goes as a link to %s, which the nodes must have; `files` can name the folder itself\n",
                name, link->target);
    }
    free(real);
}

static bool add_member(void *context, const char *inner, const struct stat *info)
{
    const struct packed_folder *folder = context;
    struct packing *packing = folder->packing;
    char *path = path_join(folder->root, inner);
    char *name = strcmp(folder->name, ".") == 0 ? string_copy(inner) : path_join(folder->name, inner);
    const FileEntry *existing = string_map_get(&packing->names, name);
    bool is_added = packing->status == STATUS_OK && mode_travels(info->st_mode) &&
                    !(existing && S_ISLNK(info->st_mode)) &&
                    !exclusions_apply(&packing->exclusions, path, name, info);

    if (is_added && S_ISLNK(info->st_mode))
        add_link(folder, path, inner, name, info);
    else if (is_added)
        add_entry(packing, path, name, info);
    if (is_added && S_ISDIR(info->st_mode) && folder->uses_gitignore && packing->status == STATUS_OK &&
        (folder_holds(path, ".git") ||
         (packing->exclusions.has_git_failed && folder_holds(path, ".gitignore"))))
        packing->status = exclusions_ask_git(&packing->exclusions, path, packing->err);
    free(name);
    free(path);
    return is_added;
}

/* Git's ignore rules apply only to the job's whole folder. A folder that the user names is wanted with its
 * contents. */
static void add_folder(struct packing *packing, const char *path, const char *name, const struct stat *info)
{
    char *root = realpath(path, NULL);
    struct packed_folder folder = {packing, root ? root : path, name,
                                   .uses_gitignore = strcmp(name, ".") == 0};
    if (folder.uses_gitignore)
        packing->status = exclusions_ask_git(&packing->exclusions, folder.root, packing->err);
    else
        add_entry(packing, path, name, info);

    struct error unreadable;
    if (packing->status == STATUS_OK &&
        tree_walk(folder.root, "", add_member, &folder, &unreadable) != STATUS_OK &&
        packing->status == STATUS_OK)
        packing->status = error_set(packing->err, STATUS_INVALID, "%s", unreadable.message);
    free(root);
}

static void add_path(struct packing *packing, const char *path, const char *name)
{
    struct stat info;
    if (packing->status != STATUS_OK)
        return;
    if (stat(path, &info) != 0)
        packing->status = error_set_errno(packing->err, STATUS_INVALID, "%s", path);
    else if (S_ISDIR(info.st_mode))
        add_folder(packing, path, name, &info);
    else if (S_ISREG(info.st_mode))
        add_entry(packing, path, name, &info);
    else
        packing->status = error_set(packing->err, STATUS_INVALID, "%s: is not a regular file", path);
}

static void add_and_rewrite(struct packing *packing, char **path)
{
    char *name = name_on_node(packing, *path);
    add_path(packing, *path, name);
    UploadedPath *uploaded = message_create(&uploaded_path__descriptor);
    uploaded->local = *path;
    uploaded->on_node = string_format("./%s", name);
    *path = string_copy(uploaded->on_node);
    free(name);

    JobSource *source = packing->submission->spec->source;
    if (source)
        *MESSAGE_APPEND(source, uploaded) = uploaded;
    else
        message_free(uploaded);
}

/* Adds the files that are read with the weights at `path`, which have been added as `name`. */
static void add_sidecars(struct packing *packing, const char *path, const char *name)
{
    struct strings sidecars = {0};
    weights_list_sidecars(path, &sidecars);
    char *here = path_folder(path), *there = path_folder(name);
    for (size_t i = 0; i < sidecars.count; i++) {
        char *original = path_join(here, sidecars.items[i]), *copy = path_join(there, sidecars.items[i]);
        add_path(packing, original, copy + strlen("./"));
        free(copy);
        free(original);
    }
    free(there);
    free(here);
    strings_free(&sidecars);
}

static void add_if_relative(void *context, const char *key, char **path)
{
    struct packing *packing = context;
    if (!job_uploads(packing->submission->spec, *path))
        return;

    char *original = string_copy(*path);
    add_and_rewrite(packing, path);
    if (strcmp(key, "model.weights") == 0 && !path_is_folder(original))
        add_sidecars(packing, original, *path);
    free(original);
}

/* The path without "." and "..", or NULL if it leads out of the folder that it starts from. */
static char *normalize(const char *path)
{
    struct text name = {0};
    for (size_t length; *path; path += length + strspn(path + length, "/")) {
        length = strcspn(path, "/");
        bool is_parent = length == 2 && strncmp(path, "..", 2) == 0;
        if (is_parent && name.length == 0) {
            text_free(&name);
            return NULL;
        }
        if (is_parent)
            text_truncate(&name, (size_t)(strrchr(name.data, '/') - name.data));
        else if (length > 1 || *path != '.')
            text_printf(&name, "/%.*s", (int)length, path);
    }
    char *normal = string_copy(name.length > 0 ? name.data + 1 : ".");
    text_free(&name);
    return normal;
}

/* Returns whether the path is the job's whole folder, which is left for the caller to add. */
static bool add_required_path(struct packing *packing, const char *path, const char *path_on_node)
{
    char *name = normalize(path_on_node), *whole = path_join(packing->submission->spec->folder, path);
    bool is_whole_folder = name && strcmp(name, ".") == 0;
    if (!name && packing->status == STATUS_OK)
        packing->status =
            error_set(packing->err, STATUS_INVALID,
                      "requirements: %s lies outside the job's folder; move it inside, or name it "
                      "by an absolute path that the nodes have",
                      path);
    else if (name && !is_whole_folder)
        add_path(packing, whole, name);
    free(whole);
    free(name);
    return is_whole_folder;
}

/* Adds the requirements file, if it is here, and what the requirements name by relative paths. Returns
 * whether they name the job's whole folder. */
static bool add_requirements(struct packing *packing, RequirementsSpec *requirements)
{
    struct requirements_scan scan = {.folder = packing->submission->spec->folder};
    char *here = path_folder(requirements->file);
    for (size_t i = 0; i < requirements->n_packages; i++)
        requirements_scan_lines(&scan, requirements->packages[i]);
    if (path_exists(requirements->file)) {
        requirements_scan_file(&scan, requirements->file);
        add_and_rewrite(packing, &requirements->file);
    }

    bool takes_folder = false;
    char *there = path_folder(requirements->file);
    for (size_t i = 0; i < scan.paths.count; i++) {
        const char *path = scan.paths.items[i], *beside = *path == '/' ? path_below(here, path) : NULL;
        char *path_on_node = beside ? path_join(there, beside) : string_copy(path);
        if (*path_on_node != '/')
            takes_folder |= add_required_path(packing, path, path_on_node);
        free(path_on_node);
    }
    free(there);
    free(here);
    requirements_scan_free(&scan);
    return takes_folder;
}

/* A job's keys keep the bare name, which its workers look up in the uploads. */
static void add_plugin(struct packing *packing, const char *kind, const char *name)
{
    char *stock = plugin_search_stock(kind, name);
    char *path = stock || strchr(name, '/') ? NULL : plugin_search_path(name);
    char *name_on_node = string_format(PLUGIN_UPLOADS "/lib%s.so", name);
    if (path)
        add_path(packing, path, name_on_node);
    free(name_on_node);
    free(path);
    free(stock);
}

/* A program may name any of them once it runs. */
static void add_plugins(struct packing *packing, const JobSpec *spec)
{
    struct strings folders = {0}, callbacks = {0};
    for (size_t i = 0; i < spec->n_callbacks; i++)
        strings_add(&callbacks, string_copy(spec->callbacks[i]->plugin));
    plugin_list_folders(&folders);
    for (size_t i = 0; spec->n_command > 0 && i < folders.count; i++)
        plugin_list_names(folders.items[i], &callbacks);

    if (spec->model)
        add_plugin(packing, "model", spec->model->plugin);
    for (size_t i = 0; i < callbacks.count; i++)
        add_plugin(packing, "callback", callbacks.items[i]);
    strings_free(&callbacks);
    strings_free(&folders);
}

/* The whole folder comes last, so that a file in it that the job names is uploaded even if it would be
 * excluded. */
static void add_everything(struct packing *packing)
{
    JobSpec *spec = packing->submission->spec;
    bool takes_folder = spec->n_command > 0 && spec->n_files == 0;
    job_visit_paths(spec, add_if_relative, packing);
    add_plugins(packing, spec);
    if (spec->requirements)
        takes_folder |= add_requirements(packing, spec->requirements);
    if (*spec->resume)
        add_and_rewrite(packing, &spec->resume);
    for (size_t i = 0; i < spec->n_files; i++) {
        char *name = name_on_node(packing, spec->files[i]);
        if (strcmp(name, ".") == 0)
            takes_folder = true;
        else
            add_and_rewrite(packing, &spec->files[i]);
        free(name);
    }
    if (takes_folder)
        add_path(packing, spec->folder, ".");
}

enum status submission_pack(Submission *submission, const char *token, struct strings *paths,
                            struct error *err)
{
    struct packing packing = {submission, paths, .exclusions.token = token, .err = err};
    add_everything(&packing);
    exclusions_report(&packing.exclusions, &packing.names);
    string_map_free(&packing.names, NULL);

    for (size_t i = 0; packing.status == STATUS_OK && i < paths->count; i++) {
        FileEntry *file = submission->files[i];
        struct digest digest = {""};
        if (file->kind != FILE_KIND__REGULAR)
            continue;
        packing.status = blob_hash(paths->items[i], &digest, &file->bytes, err);
        file->sha256 = string_copy(digest.hex);
    }
    return packing.status;
}

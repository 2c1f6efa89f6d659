#include "rpc/client/packing.h"

#include "base/file.h"
#include "rpc/client/cluster_file.h"
#include "rpc/files/blobs.h"
#include "rpc/job/job.h"
#include "rpc/job/outputs.h"
#include "rpc/proto/message.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

struct packing {
    Submission *submission;
    struct strings *paths, names;
    uint64_t bytes;
    enum status status;
    struct error *err;
};

/* What lies outside the job's folder goes into a folder of its own. */
static char *name_on_node(const struct packing *packing, const char *path)
{
    const char *folder = packing->submission->spec->folder;
    size_t length = strlen(folder);
    const char *inner = strncmp(path, folder, length) == 0 && path[length] == '/' ? path + length + 1 : "/";
    while (strncmp(inner, "./", 2) == 0)
        inner += 2;
    if (!*inner || strcmp(inner, ".") == 0 || path_is_confined(inner))
        return string_copy(*inner ? inner : ".");

    const char *base = strrchr(path, '/') + 1;
    return string_format(".outside/%zu/%s", packing->names.count, path_is_confined(base) ? base : "folder");
}

static enum status add_file(struct packing *packing, const char *path, const char *name,
                            const struct stat *info)
{
    if (strings_have(&packing->names, name))
        return STATUS_OK;
    packing->bytes += (uint64_t)info->st_size;
    if (packing->names.count == BLOBS_MOST_FILES || packing->bytes > BLOBS_MOST_BYTES)
        return error_set(
            packing->err, STATUS_INVALID,
            "%s: a job may upload %d files and %s in all; "
            "list what it needs in `files`, and name large data by an absolute path that the nodes have",
            path, BLOBS_MOST_FILES, phrase_bytes(BLOBS_MOST_BYTES).string);

    UploadedFile *file = *MESSAGE_APPEND(packing->submission, files) =
        message_create(&uploaded_file__descriptor);
    file->name = string_copy(name);
    file->bytes = (uint64_t)info->st_size;
    file->is_executable = (info->st_mode & S_IXUSR) != 0;
    strings_add(&packing->names, string_copy(name));
    strings_add(packing->paths, string_copy(path));
    return STATUS_OK;
}

/* A cluster's own files hold its secrets, and the rest are large and no input. */
static bool is_left_out(const char *path, const char *name)
{
    static const char *const names[] = {".git", "__pycache__", CLUSTER_FILE_NAME};
    static const char *const marks[] = {"pyvenv.cfg", "conda-meta", "troupe.db", "troupe-node"};
    struct stat info;
    if (lstat(path, &info) == 0 && S_ISLNK(info.st_mode) && stat(path, &info) == 0 && S_ISDIR(info.st_mode))
        fprintf(stderr, "warning: %s is a link to a folder, and is uploaded only if `files` lists it\n",
                path);

    bool is_found = strcmp(name, "runs") == 0 && !folder_holds(path, "__init__.py");
    for (size_t i = 0; i < COUNT_OF(names); i++)
        is_found |= strcmp(name, names[i]) == 0;
    for (size_t i = 0; i < COUNT_OF(marks); i++)
        is_found |= folder_holds(path, marks[i]);

    struct contact contact;
    struct error ignored;
    const char *ending = strrchr(name, '.');
    return is_found || (ending && strcmp(ending, ".yaml") == 0 &&
                        cluster_file_read(path, &contact, &ignored) == STATUS_OK);
}

static enum status add_path(struct packing *packing, const char *path, const char *name)
{
    struct stat info;
    if (stat(path, &info) != 0)
        return error_set_errno(packing->err, STATUS_INVALID, "%s", path);
    if (!S_ISDIR(info.st_mode))
        return add_file(packing, path, name, &info);

    struct strings inside = {0};
    folder_list(path, is_left_out, BLOBS_MOST_FILES + 1, &inside);
    enum status status = STATUS_OK;
    for (size_t i = 0; status == STATUS_OK && i < inside.count; i++) {
        char *file = path_join(path, inside.items[i]);
        char *inner =
            strcmp(name, ".") == 0 ? string_copy(inside.items[i]) : path_join(name, inside.items[i]);
        status = add_path(packing, file, inner);
        free(inner);
        free(file);
    }
    strings_free(&inside);
    return status;
}

static void take_along(struct packing *packing, char **path)
{
    char *name = name_on_node(packing, *path);
    if (packing->status == STATUS_OK)
        packing->status = add_path(packing, *path, name);
    free(*path);
    *path = string_format("./%s", name);
    free(name);
}

/* `path` has been taken along as `name`. */
static void take_schema(struct packing *packing, const char *path, const char *name)
{
    char *here = path_folder(path), *there = path_folder(name);
    char *schema = path_join(here, OUTPUT_SCHEMA), *copy = path_join(there, OUTPUT_SCHEMA);
    if (packing->status == STATUS_OK && path_exists(schema))
        packing->status = add_path(packing, schema, copy + strlen("./"));
    free(copy);
    free(schema);
    free(there);
    free(here);
}

static void take_if_relative(void *context, const char *key, char **path)
{
    struct packing *packing = context;
    if (!job_uploads(packing->submission->spec, *path))
        return;

    char *original = string_copy(*path);
    take_along(packing, path);
    if (strcmp(key, "model.weights") == 0)
        take_schema(packing, original, *path);
    free(original);
}

enum status submission_pack(Submission *submission, struct strings *paths, struct error *err)
{
    JobSpec *spec = submission->spec;
    struct packing packing = {submission, paths, .err = err};
    job_visit_paths(spec, take_if_relative, &packing);
    for (size_t i = 0; i < spec->n_files; i++)
        take_along(&packing, &spec->files[i]);
    if (*spec->resume)
        take_along(&packing, &spec->resume);
    if (packing.status == STATUS_OK && spec->n_command > 0 && spec->n_files == 0)
        packing.status = add_path(&packing, spec->folder, ".");
    strings_free(&packing.names);

    for (size_t i = 0; packing.status == STATUS_OK && i < paths->count; i++) {
        struct digest digest = {""};
        packing.status = blob_hash(paths->items[i], &digest, &submission->files[i]->bytes, err);
        submission->files[i]->sha256 = string_copy(digest.hex);
    }
    return packing.status;
}

/* Brings back what a job uploaded, laid out as its workers found it, with its job file. */
#include "base/file.h"
#include "rpc/client/download.h"
#include "rpc/files/blobs.h"
#include "rpc/files/entry.h"
#include "rpc/job/outputs.h"
#include "rpc/proto/message.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static enum status place_upload(struct tree *tree, const FileEntry *entry, const char *blobs,
                                struct error *err)
{
    if (entry->kind != FILE_KIND__REGULAR)
        return entry_place(tree, entry, NULL, err);

    int fd;
    enum status status = blob_open(blobs, entry->sha256, &fd, err);
    if (status == STATUS_OK) {
        status = entry_place_copy(tree, entry, fd, err);
        close(fd);
    }
    return status;
}

static enum status place_uploads(struct client *client, uint32_t job, const FileList *list,
                                 const char *folder, struct error *err)
{
    struct tree tree = {.root = folder};
    char *blobs =
        string_format("%s/" OUTPUT_PRIVATE "-%016llx", folder, (unsigned long long)random_identity());
    enum status status = client_download_uploads(client, job, list->entries, list->n_entries, blobs, err);
    for (size_t i = 0; status == STATUS_OK && i < list->n_entries; i++)
        status = place_upload(&tree, list->entries[i], blobs, err);
    for (size_t i = 0; status == STATUS_OK && i < list->n_entries; i++)
        entry_finish_folder(&tree, list->entries[i]);
    path_remove(blobs);
    free(blobs);
    tree_free(&tree);
    return status;
}

/* A command's folder has its job file already, and a model's job uploads only what that names. */
static enum status place_job_file(const JobSource *source, const char *folder, struct error *err)
{
    if (!source || source->n_command > 0)
        return STATUS_OK;

    struct stat info;
    const char *name = basename(source->path);
    char *path = path_join(folder, path_is_confined(name) && strcmp(name, "-") != 0 ? name : "job.yaml");
    enum status status = lstat(path, &info) == 0
                             ? STATUS_OK
                             : file_create(path, source->text.data, source->text.len, false, err);
    free(path);
    return status;
}

enum status client_fetch_code(struct client *client, uint32_t job, const char *folder, struct error *err)
{
    if (folder_count(folder, "!(.|..)") > 0)
        return error_set(err, STATUS_INVALID, "%s is not empty; choose another --out", folder);

    FileQuery query = FILE_QUERY__INIT;
    query.source = FILE_SOURCE__UPLOADS;
    query.job = job;
    FileList *list = NULL;
    void *original;
    enum status status = client_ask_about_job(client, "Original", job, &original, err);
    if (status == STATUS_OK)
        status = client_list(client, &query, &list, err);
    if (status == STATUS_OK)
        status = folder_create_private(folder, err);
    if (status == STATUS_OK)
        status = place_uploads(client, job, list, folder, err);
    if (status == STATUS_OK)
        status = place_job_file(((Submission *)original)->spec->source, folder, err);
    message_free(original);
    message_free(list);
    return status;
}

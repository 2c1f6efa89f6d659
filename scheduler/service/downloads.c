#include "scheduler/service/downloads.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/numbers.h"
#include "rpc/client/client.h"
#include "rpc/files/entry.h"
#include "rpc/files/list_file.h"
#include "rpc/proto/message.h"
#include "scheduler/dispatch/info.h"

#include <stdlib.h>

/* The caller frees *out. */
static enum status find_root(struct scheduler *scheduler, const FileQuery *query, char **out,
                             struct error *err)
{
    if (*query->folder && !path_is_confined(query->folder))
        return error_set(err, STATUS_INVALID, "%s is not a folder of the results",
                         phrase_quoted(query->folder).string);
    if (query->source == FILE_SOURCE__UPLOADS && scheduler->uploads) {
        *out = string_copy(scheduler->uploads);
        return STATUS_OK;
    }

    const struct job *job = job_find(scheduler, query->job);
    if (!job && query->source != FILE_SOURCE__RESULTS)
        return error_set(err, STATUS_FAILED, "job %u is not running", query->job);
    char *results = scheduler_job_folder(scheduler, query->job);
    char *source = query->source == FILE_SOURCE__CHECKPOINTS   ? checkpoints_folder(&job->checkpoints)
                   : query->source == FILE_SOURCE__WORKING_DIR ? path_join(results, OUTPUT_FILES)
                                                               : string_copy(results);
    *out = *query->folder ? path_join(source, query->folder) : string_copy(source);
    free(source);
    free(results);
    return STATUS_OK;
}

/* A job may prune checkpoints faster than they can be fetched, so the newest that was listed stays meanwhile.
 */
static void spare_checkpoint(struct job *job, bool is_listing)
{
    enum { SPARED_MS = 30000 };
    if (!job || job->submission->kind != JOB_KIND__TRAINING)
        return;
    if (is_listing) {
        size_t count;
        char *folder = path_join(job->results.folder, OUTPUT_CHECKPOINTS);
        int64_t *steps = output_list_checkpoints(folder, &count);
        job->fetched_step = count > 0 ? steps[0] : -1;
        free(steps);
        free(folder);
    }
    job->fetched_until = clock_milliseconds() + SPARED_MS;
}

/* List */

struct listing {
    const char *root;
    struct string_map entries;
};

static bool list_result(void *context, const char *name, const struct stat *info)
{
    struct listing *listing = context;
    if (!mode_travels(info->st_mode) || results_hide(name))
        return false;
    char *path = path_join(listing->root, name);
    entries_put(&listing->entries, entry_describe(name, path, info));
    free(path);
    return true;
}

static void send_entries(struct stream *stream, const struct string_map *entries)
{
    struct map_item **items = string_map_items(entries);
    FileList part = FILE_LIST__INIT;
    part.entries = memory_new(CLIENT_NAMES_AT_ONCE, sizeof *part.entries);
    for (size_t first = 0; first < entries->count; first += part.n_entries) {
        part.n_entries = size_min(CLIENT_NAMES_AT_ONCE, entries->count - first);
        for (size_t i = 0; i < part.n_entries; i++)
            part.entries[i] = items[first + i]->value;
        stream_send(stream, &part);
    }
    free(part.entries);
    free(items);
}

static enum status list_files(struct scheduler *scheduler, const void *request, struct stream *stream,
                              struct error *err)
{
    const FileQuery *query = request;
    struct job *job = job_find(scheduler, query->job);
    JobNews *news;
    char *root = NULL;
    enum status status = job_look_up(scheduler, query->job, &news, err);
    if (status == STATUS_OK)
        status = find_root(scheduler, query, &root, err);

    if (query->source == FILE_SOURCE__RESULTS)
        spare_checkpoint(job, true);

    struct listing listing = {.root = root};
    if (status == STATUS_OK && query->source == FILE_SOURCE__WORKING_DIR)
        status = job_files_list(&job->files, job->submission->files, job->submission->n_files,
                                &listing.entries, err);
    else if (status == STATUS_OK && !path_exists(root) && !*query->folder)
        status = error_set(err, STATUS_FAILED, "the scheduler's %s is gone", root);
    else if (status == STATUS_OK)
        status = tree_walk(root, "", list_result, &listing, err);

    if (status == STATUS_OK) {
        FileList header = FILE_LIST__INIT;
        header.identity =
            string_format("%s %u %.6f", digest_of(scheduler->identity.scheduler.certificate).hex, query->job,
                          news->info->submitted);
        header.has_ended = !job;
        stream_send(stream, &header);
        send_entries(stream, &listing.entries);
        free(header.identity);
    }
    string_map_free(&listing.entries, entry_free);
    free(root);
    message_free(news);
    return status;
}

const struct unary unary_list = {list_files};

/* Fetch */

struct outflow {
    struct scheduler *scheduler;
    struct stream *stream;
    char *root;
    struct tree tree;
    uint32_t results_of; /* the job, if these are its results */
    bool are_uploads, has_begun;
    struct strings names;
    size_t next;
    struct file_sender sender;
};

/* A job that runs may remove a file after it was listed. An upload must be there. */
static enum status open_next(void *context, struct outgoing_file *file, struct error *err)
{
    struct outflow *outflow = context;
    enum status status = STATUS_OK;
    while (status == STATUS_OK && !file->entry && outflow->next < outflow->names.count) {
        const char *name = outflow->names.items[outflow->next++];
        char *path = tree_find(&outflow->tree, name);
        status = path ? outgoing_open(file, name, path, err) : STATUS_OK;
        if (status == STATUS_OK && outflow->are_uploads && !file->entry)
            status =
                error_set(err, STATUS_FAILED, "the scheduler has no upload %s", phrase_quoted(name).string);
        else if (file->entry && outflow->are_uploads)
            file->entry->sha256 = string_copy(name);
        free(path);
    }
    return status;
}

static void pump(void *context)
{
    struct outflow *outflow = context;
    struct error err;
    spare_checkpoint(job_find(outflow->scheduler, outflow->results_of), false);
    tree_free(&outflow->tree); /* which may have changed since the last turn */
    enum status status =
        outflow->has_begun ? sender_pump(&outflow->sender, outflow->stream, &err) : STATUS_OK;
    if (status != STATUS_OK || outflow->sender.is_done)
        call_finish(outflow->stream, status, &err);
}

static void take_query(void *context, const void *message)
{
    struct outflow *outflow = context;
    const FileQuery *query = message;
    struct error err;
    enum status status =
        outflow->root ? STATUS_OK : find_root(outflow->scheduler, query, &outflow->root, &err);
    if (status != STATUS_OK) {
        stream_finish(outflow->stream, status, err.message);
        return;
    }

    outflow->tree.root = outflow->root;
    outflow->results_of = query->source == FILE_SOURCE__RESULTS ? query->job : 0;
    outflow->are_uploads = query->source == FILE_SOURCE__UPLOADS;
    for (size_t i = 0; i < query->n_names; i++)
        strings_add(&outflow->names, string_copy(query->names[i]));
}

static void begin(void *context)
{
    ((struct outflow *)context)->has_begun = true;
    pump(context);
}

static void forget(void *context, enum status status, const char *why)
{
    (void)status, (void)why;
    struct outflow *outflow = context;
    sender_free(&outflow->sender);
    strings_free(&outflow->names);
    tree_free(&outflow->tree);
    free(outflow->root);
    free(outflow);
}

void accept_fetch(void *context, struct stream *stream, const void *detail)
{
    (void)detail;
    struct outflow *outflow = memory_new(1, sizeof *outflow);
    *outflow = (struct outflow){context, stream, .sender = {open_next, .context = outflow}};
    stream_handle(stream, &(struct stream_handler){take_query, begin, pump, forget}, outflow);
}

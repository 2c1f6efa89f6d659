#include "scheduler/service/downloads.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/numbers.h"
#include "rpc/client/client.h"
#include "rpc/files/entry.h"
#include "rpc/files/list_file.h"
#include "rpc/proto/message.h"
#include "scheduler/dispatch/info.h"
#include "scheduler/service/access.h"
#include "scheduler/service/reruns.h"
#include "scheduler/state/token.h"
#include "scheduler/storage/original.h"

#include <fnmatch.h>
#include <stdlib.h>

/* A job's own token opens each of its checkpoints, but not the folder around them, which its program chose.
 * Only nodes have a use for a working directory. */
static enum status check_access(struct scheduler *scheduler, const struct stream *stream,
                                const FileQuery *query, struct error *err)
{
    if (*query->folder && !path_is_confined(query->folder))
        return error_set(err, STATUS_INVALID, "%s is not a folder of the results",
                         format_quoted(query->folder).string);
    if (query->source == FILE_SOURCE__RESULTS || query->source == FILE_SOURCE__UPLOADS)
        return call_look_up_job(scheduler, stream, query->job, NULL, err);

    bool is_of_checkpoint = query->source == FILE_SOURCE__CHECKPOINTS &&
                            fnmatch("step-+([0-9])", query->folder, FNM_EXTMATCH) == 0;
    return call_is_from_worker(stream, is_of_checkpoint ? query->job : 0)
               ? STATUS_OK
               : error_set(err, STATUS_FAILED, "%s",
                           stream_principal(stream).job ? OUT_OF_SCOPE
                                                        : "only the job's workers and nodes open this");
}

/* The folder of the query's source. What is below it may be links that the job has made. The caller frees
 * *out. */
static enum status find_source(struct scheduler *scheduler, const FileQuery *query, char **out,
                               struct error *err)
{
    const struct job *job = job_find(scheduler, query->job);
    if (query->source == FILE_SOURCE__UPLOADS && !scheduler->uploads)
        return error_set(err, STATUS_INVALID, "`troupe run` has no uploads");
    if (!job && query->source != FILE_SOURCE__RESULTS && query->source != FILE_SOURCE__UPLOADS)
        return error_set(err, STATUS_FAILED, "job %u is not running", query->job);

    char *results = scheduler_job_folder(scheduler, query->job);
    if (query->source == FILE_SOURCE__UPLOADS)
        *out = job ? scheduler_uploads_of(scheduler, job->submission->owner)
                   : path_join(results, ORIGINAL_UPLOADS);
    else if (query->source == FILE_SOURCE__CHECKPOINTS)
        *out = checkpoints_folder(&job->checkpoints);
    else
        *out = query->source == FILE_SOURCE__WORKING_DIR ? path_join(results, OUTPUT_FILES)
                                                         : string_copy(results);
    free(results);
    return STATUS_OK;
}

/* A job may prune checkpoints faster than they can be fetched, so the newest that was listed stays for as
 * long as the fetch goes on. Accepts NULL. */
static void spare_listed_checkpoint(struct job *job)
{
    enum { SPARED_MS = 30000 };
    if (job)
        job->fetched_until = clock_milliseconds() + SPARED_MS;
}

/* List */

struct listing {
    struct scheduler *scheduler;
    struct stream *stream; /* paused until the answer */
    FileQuery *query;

    /* As of its turn. */
    struct job *job; /* NULL if it has ended */
    JobUpdate *update;
    char *source, *root; /* the second is the query's folder within the first */

    /* What the I/O thread finds. */
    struct string_map entries;
    int64_t newest_checkpoint;
    enum status status;
    struct error err;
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

/* -1 if there is none. */
static int64_t find_newest_checkpoint(const struct job *job)
{
    size_t count;
    char *folder = path_join(job->results.folder, OUTPUT_CHECKPOINTS);
    int64_t *steps = output_list_checkpoints(folder, &count), newest = count > 0 ? steps[0] : -1;
    free(steps);
    free(folder);
    return newest;
}

static enum status list_uploads(struct listing *listing)
{
    Submission *original;
    enum status status =
        original_of_job(listing->scheduler, listing->query->job, listing->job, &original, &listing->err);
    if (status != STATUS_OK)
        return status;

    while (original->n_files > 0)
        entries_put(&listing->entries, original->files[--original->n_files]);
    message_free(original);
    return STATUS_OK;
}

/* I/O thread. */
static void collect_entries(void *context)
{
    struct listing *listing = context;
    struct job *job = listing->job;
    listing->newest_checkpoint = job ? find_newest_checkpoint(job) : -1;
    if (listing->query->source == FILE_SOURCE__UPLOADS)
        listing->status = list_uploads(listing);
    else if (*listing->query->folder && tree_has_link(listing->source, listing->query->folder))
        listing->status = error_set(&listing->err, STATUS_INVALID, "%s is not a folder of the results",
                                    format_quoted(listing->query->folder).string);
    else if (job && listing->query->source == FILE_SOURCE__WORKING_DIR)
        listing->status = job_files_list(&job->files, job->submission->files, job->submission->n_files,
                                         &listing->entries, &listing->err);
    else if (!path_exists(listing->root) && !*listing->query->folder)
        listing->status =
            error_set(&listing->err, STATUS_FAILED, "the scheduler's %s is gone", listing->root);
    else
        listing->status = tree_walk(listing->root, "", list_result, listing, &listing->err);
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

static void send_header(const struct listing *listing)
{
    FileList header = FILE_LIST__INIT;
    header.identity =
        string_format("%s %u %.6f", digest_of(listing->scheduler->identity.scheduler.certificate).hex,
                      listing->query->job, listing->update->info->submitted);
    header.has_ended = !listing->job;
    stream_send(listing->stream, &header);
    free(header.identity);
}

static void finish_listing(void *context)
{
    struct listing *listing = context;
    if (listing->status == STATUS_OK && listing->job && listing->query->source == FILE_SOURCE__RESULTS) {
        listing->job->fetched_step = listing->newest_checkpoint;
        spare_listed_checkpoint(listing->job);
    }
    if (listing->status == STATUS_OK) {
        send_header(listing);
        send_entries(listing->stream, &listing->entries);
    }
    call_finish(listing->stream, listing->status, &listing->err);
    io_queue_leave(&listing->scheduler->io, listing->query->job);

    string_map_free(&listing->entries, entry_free);
    free(listing->root);
    free(listing->source);
    message_free(listing->update);
    message_free(listing->query);
    free(listing);
}

static void begin_listing(void *context)
{
    struct listing *listing = context;
    struct scheduler *scheduler = listing->scheduler;
    listing->job = job_find(scheduler, listing->query->job);
    listing->status = job_look_up(scheduler, listing->query->job, &listing->update, &listing->err);
    if (listing->status == STATUS_OK)
        listing->status = find_source(scheduler, listing->query, &listing->source, &listing->err);
    if (listing->status != STATUS_OK) {
        finish_listing(listing);
        return;
    }

    const char *folder = listing->query->folder;
    listing->root = *folder ? path_join(listing->source, folder) : string_copy(listing->source);
    io_pool_run(scheduler->io.pool, collect_entries, finish_listing, listing);
}

/* A new attempt's working directory must have all that the last one returned, so that listing waits for it.
 */
static enum status list_files(struct scheduler *scheduler, const void *request, struct stream *stream,
                              struct error *err)
{
    const FileQuery *query = request;
    enum status status = check_access(scheduler, stream, query, err);
    if (status != STATUS_OK)
        return status;

    struct listing *listing = memory_new(1, sizeof *listing);
    *listing = (struct listing){scheduler, stream, .query = stream_keep_message(stream)};
    stream_pause(stream);
    io_queue_enter(&scheduler->io, query->job,
                   query->source == FILE_SOURCE__WORKING_DIR ? IO_IN_ORDER : IO_INTERLEAVED, begin_listing,
                   listing);
    return STATUS_OK;
}

const struct unary unary_list = {list_files};

/* Fetch */

struct fetch {
    struct scheduler *scheduler;
    struct stream *stream; /* NULL once it has closed */
    FileSource source;
    uint32_t job;
    char *root, *folder; /* the source, and the folder within it that names are relative to */
    struct strings names;
    bool has_all_names, is_reading, is_over;

    /* The I/O thread's while it is reading. */
    size_t next; /* of the names */
    struct tree tree;
    struct file_sender sender;
    FileBatch *batch;
    enum status status;
    struct error err;
};

static void fetch_destroy(struct fetch *fetch)
{
    message_free(fetch->batch);
    sender_free(&fetch->sender);
    strings_free(&fetch->names);
    tree_free(&fetch->tree);
    free(fetch->root);
    free(fetch->folder);
    free(fetch);
}

/* A job that runs may remove a file after it was listed. An upload must be there. */
static enum status open_next(void *context, struct outgoing_file *file, struct error *err)
{
    struct fetch *fetch = context;
    bool are_uploads = fetch->source == FILE_SOURCE__UPLOADS;
    enum status status = STATUS_OK;
    while (status == STATUS_OK && !file->entry && fetch->next < fetch->names.count) {
        const char *name = fetch->names.items[fetch->next++];
        char *whole = string_format("%s%s%s", fetch->folder, *fetch->folder ? "/" : "", name);
        char *path = !are_uploads || blob_is_name(whole) ? tree_find(&fetch->tree, whole) : NULL;
        free(whole);
        status = path ? outgoing_open(file, name, path, err) : STATUS_OK;
        if (status == STATUS_OK && are_uploads && !file->entry)
            status =
                error_set(err, STATUS_FAILED, "the scheduler has no upload %s", format_quoted(name).string);
        else if (file->entry && are_uploads)
            file->entry->sha256 = string_copy(name);
        free(path);
    }
    return status;
}

/* I/O thread. It has the turn, so no folder becomes a link between its being checked and a file's being
 * opened. */
static void read_batch(void *context)
{
    struct fetch *fetch = context;
    message_free(fetch->batch);
    tree_free(&fetch->tree); /* forgets what was checked in an earlier turn */
    fetch->status = sender_read_batch(&fetch->sender, &fetch->batch, &fetch->err);
}

static void read_if_room(void *context);

static void send_batch(void *context)
{
    struct fetch *fetch = context;
    fetch->is_reading = false;
    if (!fetch->stream) {
        fetch_destroy(fetch);
        return;
    }

    if (fetch->batch)
        stream_send(fetch->stream, fetch->batch);
    fetch->is_over = fetch->status != STATUS_OK || fetch->sender.is_done;
    if (fetch->is_over)
        call_finish(fetch->stream, fetch->status, &fetch->err);
    read_if_room(fetch);
}

static void read_if_room(void *context)
{
    struct fetch *fetch = context;
    if (!fetch->has_all_names || !fetch->root || fetch->is_reading || fetch->is_over ||
        stream_backlog(fetch->stream) >= SENDER_IN_FLIGHT)
        return;

    if (fetch->source == FILE_SOURCE__RESULTS)
        spare_listed_checkpoint(job_find(fetch->scheduler, fetch->job));
    fetch->is_reading = true;
    if (fetch->source == FILE_SOURCE__UPLOADS) /* which never change */
        io_pool_run(fetch->scheduler->io.pool, read_batch, send_batch, fetch);
    else
        io_queue_run(&fetch->scheduler->io, fetch->job, IO_INTERLEAVED, read_batch, send_batch, fetch);
}

/* The first query says where the files are, and each may add names. */
static void take_query(void *context, const void *message)
{
    struct fetch *fetch = context;
    const FileQuery *query = message;
    if (!fetch->root && !fetch->is_over) {
        fetch->status = check_access(fetch->scheduler, fetch->stream, query, &fetch->err);
        if (fetch->status == STATUS_OK)
            fetch->status = find_source(fetch->scheduler, query, &fetch->root, &fetch->err);
        fetch->tree.root = fetch->root;
        fetch->source = query->source;
        fetch->folder = string_copy(query->folder);
        fetch->job = query->job;
    }
    fetch->is_over = fetch->status != STATUS_OK;
    if (fetch->is_over)
        call_finish(fetch->stream, fetch->status, &fetch->err);

    for (size_t i = 0; i < query->n_names; i++)
        strings_add(&fetch->names, string_copy(query->names[i]));
}

static void take_end_of_queries(void *context)
{
    struct fetch *fetch = context;
    fetch->has_all_names = true;
    if (!fetch->root)
        call_refuse_empty(fetch->stream);
    read_if_room(fetch);
}

static void forget(void *context, enum status status, const char *why)
{
    (void)status, (void)why;
    struct fetch *fetch = context;
    fetch->stream = NULL;
    if (!fetch->is_reading)
        fetch_destroy(fetch);
}

void accept_fetch(void *context, struct stream *stream, const void *detail)
{
    (void)detail;
    struct fetch *fetch = memory_new(1, sizeof *fetch);
    *fetch = (struct fetch){context, stream, .sender = {open_next, .context = fetch}};
    stream_handle(stream, &(struct stream_handler){take_query, take_end_of_queries, read_if_room, forget},
                  fetch);
}

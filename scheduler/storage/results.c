#include "scheduler/storage/results.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/version.h"
#include "rpc/files/entry.h"
#include "rpc/files/receiver.h"
#include "rpc/proto/json.h"
#include "scheduler/storage/original.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CURSOR "cursor" OUTPUT_PARTIAL
#define FETCHED OUTPUT_PRIVATE "/was-fetched"

static char *journal_path(const char *folder, uint32_t journal)
{
    if (journal == JOURNAL_EVENTS)
        return path_join(folder, OUTPUT_EVENTS);
    return string_format("%s/logs/rank-%u.%s", folder, journal_rank(journal),
                         journal_is_stderr(journal) ? "err" : "log");
}

static char *times_path(const char *folder, uint32_t journal)
{
    return string_format("%s/" OUTPUT_PRIVATE "/log-times-1/%u", folder, journal);
}

static enum status create_in(const char *folder, const char *name, const char *text, struct error *err)
{
    char *path = path_join(folder, name);
    enum status status = file_create(path, text, strlen(text), false, err);
    free(path);
    return status == STATUS_OK ? status : STATUS_INVALID;
}

enum status results_replace_description(const char *folder, const char *description, struct error *err)
{
    char *path = path_join(folder, "job.yaml");
    struct text text = {0};
    text_printf(&text, "%s", description);
    enum status status = file_replace_private(path, &text, err);
    text_free(&text);
    free(path);
    return status;
}

enum status results_create(struct results *results, const char *description, bool has_secrets,
                           struct error *err)
{
    const char *folder = results->folder;
    char *logs = path_join(folder, "logs");
    char *format =
        string_format("{\"format\": %d, \"troupe\": \"%s\"}\n", RESULTS_FORMAT_VERSION, TROUPE_VERSION);
    enum status status = folder_create_private(folder, err);
    if (status == STATUS_OK)
        status = folder_create(logs, err);
    if (status == STATUS_OK) /* of two runs with one folder, only one can create it */
        status = create_in(folder, OUTPUT_EVENTS, "", err);
    if (status == STATUS_OK)
        status = create_in(folder, "format.json", format, err);
    if (status == STATUS_OK && *description)
        status = has_secrets ? results_replace_description(folder, description, err)
                             : create_in(folder, "job.yaml", description, err);
    free(format);
    free(logs);
    return status;
}

bool results_exist(const char *folder)
{
    return folder_holds(folder, OUTPUT_EVENTS);
}

/* Reads the events up to the first that is not whole. The last step that is there counts as complete. */
static struct cursor rebuild_cursor(const char *events)
{
    struct cursor cursor = {0};
    FILE *file = fopen(events, "re");
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t length;
         file && (length = getline(&line, &capacity, file)) > 0 && line[length - 1] == '\n';) {
        const char *kind = "";
        json_int_t step = -1, generation = (json_int_t)cursor.formed;
        json_t *event = json_loadb(line, (size_t)length, 0, NULL);
        bool counts = json_unpack(event, "{s:s, s?I, s?I}", "event", &kind, "step", &step, "generation",
                                  &generation) == 0 &&
                      strcmp(kind, "end") != 0;
        if (counts && (strcmp(kind, "step") == 0 || strcmp(kind, "rollback") == 0))
            cursor.next_record = ((uint64_t)(step + 1) << OUTPUT_RECORD_STEP_SHIFT) - 1;
        json_decref(event);
        if (!counts)
            break;
        cursor.size += (uint64_t)length;
        cursor.formed = (uint64_t)generation;
    }
    if (file)
        fclose(file);
    free(line);
    return cursor;
}

enum status results_reopen(struct results *results, struct error *err)
{
    char *cursor = path_join(results->folder, CURSOR), *events = path_join(results->folder, OUTPUT_EVENTS);
    char *private_folder = path_join(results->folder, OUTPUT_PRIVATE);
    receiver_sweep(private_folder);
    bool is_read =
        file_read_at(cursor, 0, &results->cursor, sizeof results->cursor) == sizeof results->cursor;
    if (!is_read || results->cursor.size == 0 || results->cursor.size > file_size(events))
        results->cursor = rebuild_cursor(events);

    bool is_longer = file_size(events) > results->cursor.size;
    enum status status = is_longer && truncate(events, (off_t)results->cursor.size) != 0
                             ? error_set_errno(err, STATUS_FAILED, "write %s", events)
                             : STATUS_OK;
    free(private_folder);
    free(events);
    free(cursor);
    return status;
}

enum status results_sync(const struct results *results, struct error *err)
{
    if (!results->is_durable)
        return STATUS_OK;

    struct strings paths = {0};
    strings_add(&paths, path_join(results->folder, OUTPUT_EVENTS));
    if (folder_holds(results->folder, CURSOR))
        strings_add(&paths, path_join(results->folder, CURSOR));
    strings_add(&paths, string_copy(results->folder));
    enum status status = paths_sync(&paths, err);
    strings_free(&paths);
    return status;
}

/* How many records the last step had is not known. So a checkpoint of that step counts as having lost none.
 */
enum status results_continue(struct results *results, struct error *err)
{
    char *scratch = path_join(results->folder, OUTPUT_PRIVATE_SCRATCH);
    path_remove(scratch);
    free(scratch);

    enum status status = results_reopen(results, err);
    results->cursor.next_record = (uint64_t)results_step(results) << OUTPUT_RECORD_STEP_SHIFT;
    return status;
}

static enum status write_cursor(const struct results *results, struct error *err)
{
    char *path = path_join(results->folder, CURSOR);
    int fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    enum status status = fd >= 0 ? file_write(fd, path, &results->cursor, sizeof results->cursor, err)
                                 : error_set_errno(err, STATUS_FAILED, "write %s", path);
    if (fd >= 0)
        close(fd);
    free(path);
    return status;
}

enum status results_add_records(struct results *results, Record *const *records, size_t count,
                                struct error *err)
{
    struct text lines = {0};
    uint64_t next = results->cursor.next_record;
    bool is_end = false;
    for (size_t i = 0; i < count; i++) {
        if (records[i]->number == 0 || records[i]->number >= next)
            record_write_json(records[i], &lines);
        next = records[i]->number >= next && records[i]->number > 0 ? records[i]->number + 1 : next;
        is_end |= records[i]->kind_case == RECORD__KIND_END;
    }

    size_t size;
    char *path = journal_path(results->folder, JOURNAL_EVENTS);
    enum status status = file_append(path, text_string(&lines), lines.length, &size, err);
    free(path);
    text_free(&lines);
    if (status != STATUS_OK || is_end) /* a job whose end was not stored ends again */
        return status;

    results->cursor.size = size;
    results->cursor.next_record = next;
    return results->is_durable ? write_cursor(results, err) : STATUS_OK;
}

/* The first group takes nothing back. Any records before its report are its own, from a worker that has
 * overtaken rank 0. */
void results_note_group(struct results *results, const GroupReady *ready)
{
    struct cursor *cursor = &results->cursor;
    if (ready->is_restored && (cursor->formed || ready->next_record > cursor->next_record))
        cursor->next_record = ready->next_record;
    cursor->formed = ready->generation;
}

enum status results_add_output(const struct results *results, uint32_t journal, struct log_entry entry,
                               uint64_t unread, struct error *err)
{
    char *path = journal_path(results->folder, journal);
    char *times = results->is_durable ? times_path(results->folder, journal) : NULL;
    enum status status = log_append(path, times, entry, unread, err);
    free(times);
    free(path);
    return status;
}

/* What a job wrote in its working directory may have any name. */
static bool is_the_jobs_own(const char *name)
{
    return strncmp(name, OUTPUT_FILES "/", strlen(OUTPUT_FILES "/")) == 0 ||
           strncmp(name, OUTPUT_NODE_FILES "/", strlen(OUTPUT_NODE_FILES "/")) == 0;
}

bool results_hide(const char *name)
{
    return !is_the_jobs_own(name) &&
           (strcmp(name, OUTPUT_PRIVATE) == 0 || fnmatch("*" OUTPUT_PARTIAL, name, 0) == 0);
}

struct cleanup {
    const char *folder;
    size_t left; /* to look at */
};

/* A folder given with --out may hold anything of the user's, so only names that chunk_write makes are
 * removed. */
static bool remove_if_unfinished(void *context, const char *name, const struct stat *info)
{
    struct cleanup *cleanup = context;
    if (S_ISREG(info->st_mode) && results_hide(name) &&
        fnmatch("*.+([0-9])" OUTPUT_PARTIAL, name, FNM_EXTMATCH) == 0) {
        char *path = path_join(cleanup->folder, name);
        unlink(path);
        free(path);
    }
    cleanup->left -= cleanup->left > 0;
    return cleanup->left > 0 && strcmp(name, OUTPUT_FILES) != 0 && strcmp(name, OUTPUT_NODE_FILES) != 0 &&
           strcmp(name, ORIGINAL_UPLOADS) != 0;
}

void results_finish(const struct results *results)
{
    enum { MAX_FILES = 20000 };
    tree_walk(results->folder, "", remove_if_unfinished, &(struct cleanup){results->folder, MAX_FILES},
              &(struct error){0});

    char *cursor = path_join(results->folder, CURSOR),
         *private_folder = path_join(results->folder, OUTPUT_PRIVATE);
    if (results->is_durable)
        unlink(cursor);
    rmdir(private_folder);
    free(private_folder);
    free(cursor);
}

enum status results_set_fetched(const char *folder, bool are_fetched, struct error *err)
{
    char *path = path_join(folder, FETCHED);
    enum status status = are_fetched ? file_append(path, "", 0, &(size_t){0}, err) : STATUS_OK;
    if (!are_fetched)
        unlink(path);
    free(path);
    return status;
}

bool results_are_fetched(const char *folder)
{
    return folder_holds(folder, FETCHED);
}

size_t results_size(const char *folder, uint32_t journal)
{
    char *path = journal_path(folder, journal);
    size_t size = file_size(path);
    free(path);
    return size;
}

size_t results_read(const char *folder, uint32_t journal, uint64_t offset, void *buffer, size_t capacity)
{
    char *path = journal_path(folder, journal);
    size_t length = file_read_at(path, offset, buffer, capacity);
    free(path);
    return length;
}

uint64_t results_length(const char *folder, uint32_t journal)
{
    char *path = journal_path(folder, journal);
    uint64_t length = log_length(path);
    free(path);
    return length;
}

size_t results_follow(const char *folder, uint32_t journal, uint64_t *offset, void *buffer, size_t capacity)
{
    char *path = journal_path(folder, journal);
    size_t length = log_read(path, offset, buffer, capacity);
    free(path);
    return length;
}

uint64_t results_find_tail(const char *folder, uint32_t journal, uint64_t lines)
{
    char *path = journal_path(folder, journal);
    uint64_t offset = log_find_tail(path, lines);
    free(path);
    return offset;
}

struct log_pieces results_read_times(const char *folder, uint32_t journal, uint64_t from, uint64_t to)
{
    char *path = times_path(folder, journal);
    struct log_pieces pieces = log_times_read(path, from, to);
    free(path);
    return pieces;
}

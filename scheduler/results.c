#include "scheduler/results.h"

#include "base/memory.h"
#include "base/numbers.h"
#include "base/version.h"
#include "rpc/files/chunks.h"
#include "rpc/proto/json.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define EVENTS "events.jsonl"
#define CURSOR "cursor" OUTPUT_PARTIAL

static char *journal_path(const char *folder, uint32_t journal)
{
    if (journal == JOURNAL_EVENTS)
        return path_join(folder, EVENTS);
    return string_format("%s/logs/rank-%u.%s", folder, journal_rank(journal),
                         journal_is_stderr(journal) ? "err" : "log");
}

static enum status create_in(const char *folder, const char *name, const char *text, struct error *err)
{
    char *path = path_join(folder, name);
    enum status status = file_create(path, text, strlen(text), false, err);
    free(path);
    return status == STATUS_OK ? status : STATUS_INVALID;
}

enum status results_create(struct results *results, const char *description, struct error *err)
{
    const char *folder = results->folder;
    enum status status = output_check_unused(folder, err);
    char *logs = path_join(folder, "logs");
    char *format =
        string_format("{\"format\": %d, \"troupe\": \"%s\"}\n", RESULTS_FORMAT_VERSION, TROUPE_VERSION);
    if (status == STATUS_OK)
        status = folder_create(logs, err);
    if (status == STATUS_OK) /* of two runs that race to here, one creates it */
        status = create_in(folder, EVENTS, "", err);
    if (status == STATUS_OK)
        status = create_in(folder, "format.json", format, err);
    if (status == STATUS_OK && *description)
        status = create_in(folder, "job.yaml", description, err);
    free(format);
    free(logs);
    return status;
}

enum status results_reopen(struct results *results, const char *description, struct error *err)
{
    if (!folder_holds(results->folder, EVENTS))
        return results_create(results, description, err);

    char *cursor = path_join(results->folder, CURSOR), *events = path_join(results->folder, EVENTS);
    int fd = open(cursor, O_RDONLY | O_CLOEXEC);
    if (fd < 0 || read(fd, &results->cursor, sizeof results->cursor) != sizeof results->cursor)
        results->cursor = (struct cursor){0};
    if (fd >= 0)
        close(fd);

    bool is_longer = file_size(events) > results->cursor.size;
    enum status status = is_longer && truncate(events, (off_t)results->cursor.size) != 0
                             ? error_set_errno(err, STATUS_FAILED, "write %s", events)
                             : STATUS_OK;
    free(events);
    free(cursor);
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

enum status results_add_output(const struct results *results, uint32_t journal, ProtobufCBinaryData text,
                               struct error *err)
{
    static const char notice[] = "\n[troupe: this log is full, and further output is dropped]\n";
    char *path = journal_path(results->folder, journal);
    size_t size = file_size(path);
    enum status status = STATUS_OK;
    if (size < RESULTS_MOST_LOG_BYTES)
        status = file_append(path, text.data, size_min(text.len, RESULTS_MOST_LOG_BYTES - size), &size, err);
    if (status == STATUS_OK && size == RESULTS_MOST_LOG_BYTES)
        status = file_append(path, notice, strlen(notice), &size, err);
    free(path);
    return status;
}

bool results_hide(const char *path, const char *name)
{
    (void)path;
    size_t length = strlen(name), ending = strlen(OUTPUT_PARTIAL);
    return length > ending && strcmp(name + length - ending, OUTPUT_PARTIAL) == 0;
}

/* A folder given with --out may hold anything of the user's, so only names that chunk_write makes are
 * removed. */
static bool remove_if_unfinished(const char *path, const char *name)
{
    if (!results_hide(path, name))
        return false;
    const char *end = name + strlen(name) - strlen(OUTPUT_PARTIAL), *digits = end;
    while (digits > name && digits[-1] >= '0' && digits[-1] <= '9')
        digits--;
    if (digits < end && digits > name && digits[-1] == '.')
        unlink(path);
    return true;
}

void results_finish(const struct results *results)
{
    enum { MOST_FILES = 20000 };
    struct strings names = {0};
    folder_list(results->folder, remove_if_unfinished, MOST_FILES, &names);
    strings_free(&names);

    char *cursor = path_join(results->folder, CURSOR);
    if (results->is_durable)
        unlink(cursor);
    free(cursor);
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
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t length = fd >= 0 ? pread(fd, buffer, capacity, (off_t)offset) : 0;
    if (fd >= 0)
        close(fd);
    free(path);
    return length > 0 ? (size_t)length : 0;
}

#include "scheduler/results.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "base/version.h"
#include "rpc/job/job.h"
#include "scheduler/record.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define PARTIAL ".partial"

/* A zeroed one is closed. */
struct journal {
    char *path;
    int fd;
    size_t size;
};

struct results {
    char *folder;
    struct journal *journals;
    size_t journal_count;
    struct journal incoming;
    bool lost_a_chunk;
};

static enum status journal_open(struct journal *journal, const char *folder, const char *name,
                                struct error *err)
{
    char *path = path_join(folder, name);
    int fd = open(path, O_RDWR | O_CREAT | O_EXCL | O_APPEND | O_CLOEXEC, 0666);
    if (fd < 0) {
        error_format_errno(err, "create %s", path);
        free(path);
        return STATUS_INVALID;
    }
    *journal = (struct journal){.path = path, .fd = fd};
    return STATUS_OK;
}

static void journal_close(struct journal *journal)
{
    if (journal->path)
        close(journal->fd);
    free(journal->path);
    *journal = (struct journal){0};
}

/* All or nothing, so that a full disk leaves no half line. */
static enum status journal_append(struct journal *journal, const void *bytes, size_t size, struct error *err)
{
    enum status status = file_write(journal->fd, journal->path, bytes, size, err);
    if (status == STATUS_OK)
        journal->size += size;
    else if (ftruncate(journal->fd, (off_t)journal->size) != 0)
        error_prefix(err, "a write was left half done");
    return status;
}

static enum status write_new(const char *folder, const char *name, const struct text *text, struct error *err)
{
    struct journal file = {0};
    enum status status = journal_open(&file, folder, name, err);
    if (status == STATUS_OK)
        status = journal_append(&file, text->data, text->length, err);
    journal_close(&file);
    return status;
}

static enum status check_unused(const char *folder, struct error *err)
{
    static const char *const names[] = {"events.jsonl", "model.safetensors", ("model.safetensors" PARTIAL),
                                        "job.yaml",     "format.json",       "logs/rank-0.log"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        char *path = path_join(folder, names[i]);
        struct stat info;
        bool exists = lstat(path, &info) == 0;
        free(path);
        if (exists)
            return error_set(err, STATUS_INVALID,
                             "%s already holds %s, and a run never overwrites; choose another --out", folder,
                             names[i]);
    }
    return STATUS_OK;
}

static enum status write_descriptions(const char *folder, const JobSpec *job, struct error *err)
{
    struct text format = {0}, yaml = {0};
    text_printf(&format, "{\"format\": %d, \"troupe\": \"%s\"}\n", RESULTS_FORMAT_VERSION, TROUPE_VERSION);
    job_write(job, &yaml);

    enum status status = write_new(folder, "format.json", &format, err);
    if (status == STATUS_OK)
        status = write_new(folder, "job.yaml", &yaml, err);
    text_free(&yaml);
    text_free(&format);
    return status;
}

static enum status open_logs(struct results *results, struct error *err)
{
    char *logs = path_join(results->folder, "logs");
    enum status status = folder_create(logs, err);
    for (size_t i = JOURNAL_FIRST_LOG; status == STATUS_OK && i < results->journal_count; i++) {
        char name[48];
        snprintf(name, sizeof name, "rank-%zu.log", i - JOURNAL_FIRST_LOG);
        status = journal_open(&results->journals[i], logs, name, err);
    }
    free(logs);
    return status;
}

enum status results_create(const char *folder, const JobSpec *job, struct results **out, struct error *err)
{
    struct results *results = memory_new(1, sizeof *results);
    results->folder = string_copy(folder);
    results->journal_count = JOURNAL_FIRST_LOG + (size_t)job->workers;
    results->journals = memory_new(results->journal_count, sizeof *results->journals);

    enum status status = check_unused(folder, err);
    if (status == STATUS_OK)
        status = folder_create(folder, err);
    if (status == STATUS_OK) /* of two runs that race to here, one creates it */
        status = journal_open(&results->journals[JOURNAL_EVENTS], folder, "events.jsonl", err);
    if (status == STATUS_OK)
        status = write_descriptions(folder, job, err);
    if (status == STATUS_OK)
        status = open_logs(results, err);
    if (status != STATUS_OK) {
        results_destroy(results);
        return status;
    }

    *out = results;
    return STATUS_OK;
}

void results_destroy(struct results *results)
{
    if (!results)
        return;

    if (results->incoming.path)
        unlink(results->incoming.path);
    journal_close(&results->incoming);
    for (size_t i = 0; i < results->journal_count; i++)
        journal_close(&results->journals[i]);
    free(results->journals);
    free(results->folder);
    free(results);
}

enum status results_add_records(struct results *results, Record *const *records, size_t count,
                                struct error *err)
{
    struct text lines = {0};
    for (size_t i = 0; i < count; i++)
        record_write_json(records[i], &lines);

    enum status status = journal_append(&results->journals[JOURNAL_EVENTS], lines.data, lines.length, err);
    text_free(&lines);
    return status;
}

enum status results_add_output(struct results *results, uint32_t rank, ProtobufCBinaryData text,
                               struct error *err)
{
    static const char notice[] = "\n[troupe: this log is full, and further output is dropped]\n";
    struct journal *log = &results->journals[JOURNAL_FIRST_LOG + rank];
    if (log->size >= RESULTS_MOST_LOG_BYTES)
        return STATUS_OK;

    enum status status =
        journal_append(log, text.data, size_min(text.len, RESULTS_MOST_LOG_BYTES - log->size), err);
    if (status == STATUS_OK && log->size == RESULTS_MOST_LOG_BYTES)
        status = journal_append(log, notice, strlen(notice), err);
    return status;
}

static enum status begin_file(struct results *results, const char *name, struct error *err)
{
    if (!*name || *name == '.' || strchr(name, '/'))
        return error_set(err, STATUS_FAILED, "%s is not a name for a result", phrase_quoted(name).string);

    char *partial = string_format("%s" PARTIAL, name);
    enum status status = journal_open(&results->incoming, results->folder, partial, err);
    free(partial);
    return status;
}

static enum status commit_file(struct journal *file, struct error *err)
{
    char *path = string_format("%.*s", (int)(strlen(file->path) - strlen(PARTIAL)), file->path);
    enum status status = STATUS_OK;
    if (fsync(file->fd) == 0 && rename(file->path, path) == 0)
        journal_close(file);
    else
        status = error_set_errno(err, STATUS_FAILED, "write %s", path);
    free(path);
    return status;
}

enum status results_add_chunk(struct results *results, const FileChunk *chunk, struct error *err)
{
    if (results->lost_a_chunk)
        return error_set(err, STATUS_FAILED, "an earlier part of %s was not written", chunk->name);

    enum status status = results->incoming.path ? STATUS_OK : begin_file(results, chunk->name, err);
    if (status == STATUS_OK)
        status = journal_append(&results->incoming, chunk->data.data, chunk->data.len, err);
    if (status == STATUS_OK && chunk->last)
        status = commit_file(&results->incoming, err);
    results->lost_a_chunk = status != STATUS_OK;
    return status;
}

size_t results_journal_count(const struct results *results)
{
    return results->journal_count;
}

size_t results_read(const struct results *results, size_t journal, size_t offset, void *buffer,
                    size_t capacity)
{
    const struct journal *file = &results->journals[journal];
    ssize_t length = offset < file->size ? pread(file->fd, buffer, capacity, (off_t)offset) : 0;
    return length > 0 ? (size_t)length : 0;
}

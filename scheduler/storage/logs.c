#include "scheduler/storage/logs.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "rpc/job/outputs.h"
#include "scheduler/storage/log_times.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_BYTES = 16 << 20, HEAD_BYTES = 2 << 20, TAIL_BYTES = 6 << 20 };

/* The notice follows the head of the log, and is the only place where the count is kept. */
#define NOTICE_START "\n[troupe: this log is full; bytes dropped here: "
#define NOTICE_FORMAT NOTICE_START "%15" PRIu64 "]\n"
enum { NOTICE_BYTES = sizeof NOTICE_START - 1 + 15 + 2 };

/* 0 if there is no notice. */
static uint64_t read_dropped(const char *path)
{
    char notice[NOTICE_BYTES + 1] = "";
    size_t length = file_read_at(path, HEAD_BYTES, notice, NOTICE_BYTES);
    return length == NOTICE_BYTES && strncmp(notice, NOTICE_START, strlen(NOTICE_START)) == 0
               ? strtoull(notice + strlen(NOTICE_START), NULL, 10)
               : 0;
}

uint64_t log_length(const char *path)
{
    uint64_t dropped = read_dropped(path);
    return file_size(path) + (dropped ? dropped - NOTICE_BYTES : 0);
}

size_t log_read(const char *path, uint64_t *offset, void *buffer, size_t capacity)
{
    uint64_t dropped = *offset >= HEAD_BYTES ? read_dropped(path) : 0;
    if (dropped && *offset < HEAD_BYTES + dropped) {
        *offset = HEAD_BYTES + dropped;
        return file_read_at(path, HEAD_BYTES, buffer, size_min(capacity, NOTICE_BYTES));
    }

    size_t wanted = *offset < HEAD_BYTES ? size_min(capacity, HEAD_BYTES - *offset) : capacity;
    size_t length = file_read_at(path, dropped ? *offset - dropped + NOTICE_BYTES : *offset, buffer, wanted);
    *offset += length;
    return length;
}

static enum status drop_middle(const char *path, size_t size, uint64_t length, struct error *err)
{
    struct text kept = {0};
    file_read_at(path, 0, text_extend(&kept, HEAD_BYTES), HEAD_BYTES);
    text_printf(&kept, NOTICE_FORMAT, length - HEAD_BYTES - TAIL_BYTES);
    file_read_at(path, size - TAIL_BYTES, text_extend(&kept, TAIL_BYTES), TAIL_BYTES);

    char *draft = string_format("%s" OUTPUT_PARTIAL, path);
    unlink(draft);
    enum status status = file_create(draft, kept.data, kept.length, false, err);
    if (status == STATUS_OK && rename(draft, path) != 0)
        status = error_set_errno(err, STATUS_FAILED, "write %s", path);
    free(draft);
    text_free(&kept);
    return status;
}

enum status log_append(const char *path, const char *times, struct log_entry entry, uint64_t unread,
                       struct error *err)
{
    size_t total;
    enum status status = file_append(path, entry.bytes, entry.size, &total, err);
    if (status != STATUS_OK)
        return status;

    uint64_t length = total > HEAD_BYTES ? log_length(path) : total;
    if (times && entry.size > 0)
        log_times_append(times, length, entry.time);
    if (total <= MAX_BYTES || length - TAIL_BYTES > unread)
        return STATUS_OK;

    if (times)
        log_times_drop(times, HEAD_BYTES, length - TAIL_BYTES);
    return drop_middle(path, total, length, err);
}

uint64_t log_find_tail(const char *path, uint64_t lines)
{
    struct mapping log;
    if (file_map(path, &log, &(struct error){0}) != STATUS_OK)
        return 0;

    size_t at = log.size;
    for (; lines > 0 && at > 0; lines--) {
        const unsigned char *before = memrchr(log.bytes, '\n', at - 1);
        at = before ? (size_t)(before - log.bytes) + 1 : 0;
    }
    file_unmap(&log);

    uint64_t dropped = at > HEAD_BYTES ? read_dropped(path) : 0;
    return !dropped ? at : at < HEAD_BYTES + NOTICE_BYTES ? HEAD_BYTES : at - NOTICE_BYTES + dropped;
}

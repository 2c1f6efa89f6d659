#include "scheduler/storage/log_times.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/numbers.h"

#include <unistd.h>

struct record {
    uint64_t end;
    int64_t time;
};

void log_times_append(const char *path, uint64_t end, int64_t time)
{
    file_append(path, &(struct record){end, time}, sizeof(struct record), &(size_t){0}, &(struct error){0});
}

struct records {
    struct mapping file;
    const struct record *items;
    size_t count;
};

/* None if the file cannot be read. */
static struct records map_records(const char *path)
{
    struct records records = {0};
    if (file_map(path, &records.file, &(struct error){0}) != STATUS_OK)
        return (struct records){0};
    records.items = (const void *)records.file.bytes;
    records.count = records.file.size / sizeof *records.items;
    return records;
}

static size_t first_ending_after(const struct records *records, uint64_t offset)
{
    size_t low = 0;
    for (size_t high = records->count; low < high;) {
        size_t middle = low + (high - low) / 2;
        if (records->items[middle].end <= offset)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

void log_times_drop(const char *path, uint64_t from, uint64_t to)
{
    struct records records = map_records(path);
    size_t head = first_ending_after(&records, from) + 1, tail = first_ending_after(&records, to);
    if (head < tail) {
        unlink(path); /* the mapping keeps the old one */
        file_append(path, records.items, head * sizeof *records.items, &(size_t){0}, &(struct error){0});
        file_append(path, records.items + tail, (records.count - tail) * sizeof *records.items, &(size_t){0},
                    &(struct error){0});
    }
    file_unmap(&records.file);
}

struct log_pieces log_times_read(const char *path, uint64_t from, uint64_t to)
{
    struct log_pieces pieces = {0};
    struct records records = map_records(path);
    int64_t time = records.count > 0 ? records.items[records.count - 1].time : 0;
    for (size_t at = first_ending_after(&records, from); from < to; at++) {
        struct record record = at < records.count ? records.items[at] : (struct record){to, time};
        uint64_t end = size_max(from, size_min(record.end, to));
        pieces.times = memory_grow(pieces.times, pieces.count, sizeof *pieces.times);
        pieces.times[pieces.count] = record.time;
        *APPEND(pieces.bytes, pieces.count) = (uint32_t)(end - from);
        from = end;
    }
    file_unmap(&records.file);
    return pieces;
}

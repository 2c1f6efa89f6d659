/* The stock `tensorboard` callback: metrics as scalars in an event file.
 *
 * The file is TFRecords: a length of 8 bytes, its masked CRC-32C, the data, and the data's. Each holds a
 * tensorflow.Event, whose few fields are encoded here so that the plugin links against nothing. */
#include <troupe/callback.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* Protobuf keys: a field's number times 8, plus its wire type. */
enum {
    EVENT_WALL_TIME = 1 << 3 | 1,
    EVENT_STEP = 2 << 3 | 0,
    EVENT_FILE_VERSION = 3 << 3 | 2,
    EVENT_SUMMARY = 5 << 3 | 2,
    SUMMARY_VALUE = 1 << 3 | 2,
    VALUE_TAG = 1 << 3 | 2,
    VALUE_SIMPLE_VALUE = 2 << 3 | 5,
};

enum { MAX_NAME_BYTES = 4096 }; /* of a metric, as <troupe/trainer.h> says */

struct buffer {
    unsigned char bytes[MAX_NAME_BYTES + 128];
    size_t size;
};

struct writer {
    const char *folder;
    char file[256]; /* empty until this worker writes as rank 0 */
};

static void put(struct buffer *buffer, const void *bytes, size_t size)
{
    memcpy(buffer->bytes + buffer->size, bytes, size);
    buffer->size += size;
}

static void put_varint(struct buffer *buffer, uint64_t number)
{
    for (; number >= 0x80; number >>= 7)
        buffer->bytes[buffer->size++] = (unsigned char)(number | 0x80);
    buffer->bytes[buffer->size++] = (unsigned char)number;
}

static void put_field(struct buffer *buffer, unsigned key, const void *bytes, size_t size)
{
    put_varint(buffer, key);
    if (key % 8 == 2)
        put_varint(buffer, size);
    put(buffer, bytes, size);
}

static void put_checked(struct buffer *buffer, const void *bytes, size_t size)
{
    uint32_t crc = UINT32_MAX;
    for (size_t i = 0; i < size; i++) {
        crc ^= ((const unsigned char *)bytes)[i];
        for (int bit = 0; bit < 8; bit++)
            crc = crc >> 1 ^ (crc & 1 ? 0x82F63B78 : 0);
    }

    uint32_t masked = (~crc >> 15 | ~crc << 17) + 0xA282EAD8;
    put(buffer, bytes, size);
    put(buffer, &masked, sizeof masked);
}

static void write_event(const struct writer *writer, troupe_trainer *trainer, unsigned key, const void *what,
                        size_t size)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    struct buffer event = {0}, record = {0};
    put_field(&event, EVENT_WALL_TIME, &(double){(double)now.tv_sec + 1e-9 * (double)now.tv_nsec},
              sizeof(double));
    put_varint(&event, EVENT_STEP);
    put_varint(&event, (uint64_t)troupe_step(trainer));
    put_field(&event, key, what, size);

    put_checked(&record, &(uint64_t){event.size}, sizeof(uint64_t));
    put_checked(&record, event.bytes, event.size);
    troupe_append_file(trainer, writer->file, record.bytes, record.size);
}

/* TensorBoard reads a folder's files in the order of their names, and does not go back to an earlier one. */
static void begin_file(struct writer *writer, troupe_trainer *trainer)
{
    static const char version[] = "brain.Event:2";
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    snprintf(writer->file, sizeof writer->file, "%s/events.out.tfevents.%lld.%09ld", writer->folder,
             (long long)now.tv_sec, now.tv_nsec);
    write_event(writer, trainer, EVENT_FILE_VERSION, version, strlen(version));
}

static troupe_status log_scalars(void *self, troupe_trainer *trainer, const char *const *names,
                                 const double *values, size_t count)
{
    struct writer *writer = self;
    if (troupe_rank(trainer) != 0) {
        writer->file[0] = '\0';
        return TROUPE_OK;
    }

    if (!writer->file[0])
        begin_file(writer, trainer);
    for (size_t i = 0; i < count; i++) {
        struct buffer value = {0}, summary = {0};
        put_field(&value, VALUE_TAG, names[i], strnlen(names[i], MAX_NAME_BYTES));
        put_field(&value, VALUE_SIMPLE_VALUE, &(float){(float)values[i]}, sizeof(float));
        put_field(&summary, SUMMARY_VALUE, value.bytes, value.size);
        write_event(writer, trainer, EVENT_SUMMARY, summary.bytes, summary.size);
    }
    return TROUPE_OK;
}

static troupe_status create(void **self, troupe_options *options)
{
    struct writer *writer = *self = calloc(1, sizeof *writer);
    if (!writer)
        return troupe_fail(options, "out of memory");
    writer->folder = troupe_option_file(options, "dir", "tensorboard");
    return TROUPE_OK;
}

static troupe_status destroy(void *self)
{
    free(self);
    return TROUPE_OK;
}

TROUPE_CALLBACK("tensorboard", TROUPE_HOOK(create, create), TROUPE_HOOK(destroy, destroy),
                TROUPE_HOOK(on_log, log_scalars));

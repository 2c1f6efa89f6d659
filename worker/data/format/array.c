#include "worker/data/format/array.h"

#include "base/memory.h"
#include "base/numbers.h"
#include "worker/data/format/gzip.h"

#include <xxhash.h>

static enum status check_size(const struct header *header, size_t size, struct error *err)
{
    if (size == header->file_size)
        return STATUS_OK;
    return error_set(err, STATUS_INVALID, "%s: its shape %s needs %zu bytes of data, and it has %zu",
                     size < header->file_size ? "truncated" : "longer than its header says",
                     format_shape(header->shape, header->rank).string, header->file_size - header->size,
                     size - header->size);
}

/* The file's start, which is unpacked into `buffer` if need be. */
static struct mapping start_of(struct mapping file, unsigned char buffer[static HEADER_MAX_BYTES])
{
    return gzip_detect(file) ? (struct mapping){buffer, gzip_peek(file, buffer, HEADER_MAX_BYTES)} : file;
}

bool array_detect(struct mapping file)
{
    unsigned char buffer[HEADER_MAX_BYTES];
    struct mapping start = start_of(file, buffer);
    return header_is_npy(start) || header_is_idx(start) || npz_detect(start);
}

/* If the header gives a size over the limit, the file is refused before it is unpacked. */
static enum status unpack(struct contents *file, struct npz_choice choice, struct error *err)
{
    unsigned char buffer[HEADER_MAX_BYTES];
    struct header header;
    enum status status = STATUS_OK;
    if (gzip_detect(file->view) && header_parse(start_of(file->view, buffer), &header, err) == STATUS_OK)
        status = contents_check_unpacked_size(header.file_size, err);
    if (status == STATUS_OK)
        status = contents_unpack(file, err);
    return status == STATUS_OK ? npz_extract(file, choice, err) : status;
}

enum status array_parse(struct contents file, struct npz_choice choice, struct array *out, struct error *err)
{
    enum status status = unpack(&file, choice, err);
    *out = (struct array){.contents = file};
    const struct header *header = &out->header;

    if (status == STATUS_OK)
        status = header_parse(file.view, &out->header, err);
    if (status == STATUS_OK)
        status = check_size(header, file.view.size, err);
    if (status == STATUS_OK && header->rank == 0)
        status = error_set(err, STATUS_INVALID, "holds a single number, not a row for each sample");
    if (status == STATUS_OK && !shape_bytes(header->shape + 1, header->rank - 1, 1, &out->columns))
        status = error_set(err, STATUS_INVALID, "its rows are larger than any file");
    if (status != STATUS_OK) {
        array_close(out);
        return status;
    }

    out->rows = header->shape[0];
    out->data = file.view.bytes + header->size;
    return STATUS_OK;
}

enum status array_open(const char *path, struct npz_choice choice, struct array *out, struct error *err)
{
    struct contents file;
    enum status status = contents_map(path, &file, err);
    if (status != STATUS_OK)
        return status;

    status = array_parse(file, choice, out, err);
    return status == STATUS_OK ? status : error_wrap(err, status, "%s", path);
}

void array_close(struct array *array)
{
    contents_close(&array->contents);
    *array = (struct array){0};
}

/* Columns count in C order whatever the file's order is, as numpy's reshape has it. */
static size_t index_of(const struct array *array, size_t row, size_t column)
{
    const struct header *header = &array->header;
    if (!header->fortran_order)
        return row * array->columns + column;

    size_t index = 0;
    for (size_t axis = header->rank - 1; axis > 0; axis--) {
        index = index * header->shape[axis] + column % header->shape[axis];
        column /= header->shape[axis];
    }
    return index * array->rows + row;
}

static const unsigned char *address_of(const struct array *array, size_t row, size_t column)
{
    return array->data + index_of(array, row, column) * array->header.element.size;
}

double array_at(const struct array *array, size_t row, size_t column)
{
    return element_read(array->header.element, address_of(array, row, column));
}

void array_read_row(const struct array *array, size_t row, float *out)
{
    if (!array->header.fortran_order)
        elements_read(array->header.element, address_of(array, row, 0), array->columns, out);
    else
        for (size_t column = 0; column < array->columns; column++)
            out[column] = (float)array_at(array, row, column);
}

void array_prefetch_row(const struct array *array, size_t row)
{
    enum { CACHE_LINE = 64, ENOUGH = 1024 }; /* by then the processor has seen the pattern */
    size_t bytes =
        array->header.fortran_order ? 0 : size_min(array->columns * array->header.element.size, ENOUGH);
    for (size_t at = 0; at < bytes; at += CACHE_LINE)
        __builtin_prefetch(address_of(array, row, 0) + at);
}

size_t array_find_unusable_row(const struct array *array)
{
    size_t count = array->rows * array->columns;
    size_t index = elements_find_unusable(array->header.element, array->data, count);
    if (index == count)
        return array->rows;
    return array->header.fortran_order ? index % array->rows : index / array->columns;
}

uint64_t array_digest(const struct array *array, enum digest_part part, uint64_t seed)
{
    enum { BLOCKS = 256, BLOCK_BYTES = 256 << 10 };
    size_t bytes = array->rows * array->columns * array->header.element.size;
    for (size_t i = 0; i < BLOCKS; i++) {
        struct range block = range_split(bytes, i, BLOCKS);
        size_t sampled = size_min(block.count, BLOCK_BYTES);
        seed = part == DIGEST_SAMPLE
                   ? XXH3_64bits_withSeed(array->data + block.first, sampled, seed)
                   : XXH3_64bits_withSeed(array->data + block.first + sampled, block.count - sampled, seed);
    }
    return seed;
}

struct array array_over(struct contents contents, struct element element, size_t columns)
{
    size_t size = contents.view.size, rows = size / element.size / columns;
    struct header header = {.element = element, .rank = 2, .shape = {rows, columns}, .file_size = size};
    return (struct array){header, rows, columns, contents.view.bytes, contents};
}

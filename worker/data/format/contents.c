#include "worker/data/format/contents.h"

#include "base/numbers.h"
#include "base/spool.h"
#include "worker/data/format/gzip.h"
#include "worker/data/format/magic.h"

#include <errno.h>
#include <iconv.h>
#include <string.h>
#include <unistr.h>

#define UTF8_BOM "\xEF\xBB\xBF"
#define SWAPPED_BOM "\xEF\xBF\xBE" /* what the other byte order makes of it */

enum status contents_map(const char *path, struct contents *out, struct error *err)
{
    *out = (struct contents){0};
    enum status status = file_map(path, &out->owned, err);
    out->view = out->owned;
    return status;
}

void contents_close(struct contents *contents)
{
    file_unmap(&contents->owned);
    *contents = (struct contents){0};
}

void contents_replace(struct contents *contents, struct mapping copy)
{
    contents_close(contents);
    *contents = (struct contents){copy, copy, .is_copy = true};
}

enum status contents_check_unpacked_size(size_t bytes, struct error *err)
{
    return bytes <= CONTENTS_MAX_UNPACKED_BYTES
               ? STATUS_OK
               : error_set(err, STATUS_INVALID,
                           "would unpack to %s, over the limit of %s; unpack it first, so that it is mapped",
                           format_bytes(bytes).string, format_bytes(CONTENTS_MAX_UNPACKED_BYTES).string);
}

enum status contents_unpack(struct contents *contents, struct error *err)
{
    if (!gzip_detect(contents->view))
        return STATUS_OK;

    struct mapping unpacked;
    enum status status = gzip_unpack(contents->view, CONTENTS_MAX_UNPACKED_BYTES, &unpacked, err);
    if (status == STATUS_OK)
        contents_replace(contents, unpacked);
    return status;
}

static enum status convert(struct contents *contents, iconv_t converter, struct error *err)
{
    struct spool spool;
    enum status status = spool_open(&spool, err);
    if (status != STATUS_OK)
        return status;

    char *in = (char *)contents->view.bytes, piece[64 << 10];
    size_t size = contents->view.size, left = size;
    for (bool has_more = true; has_more;) {
        char *out = piece;
        size_t room = sizeof piece;
        has_more = iconv(converter, &in, &left, &out, &room) == (size_t)-1 && errno == E2BIG;
        spool_write(&spool, piece, sizeof piece - room);
    }

    char *out = piece; /* some encodings hold a letter back, in case an accent follows */
    iconv(converter, NULL, NULL, &out, &(size_t){sizeof piece});
    spool_write(&spool, piece, (size_t)(out - piece));

    struct mapping text;
    status = spool_finish(&spool, &text, err);
    contents_replace(contents, text);
    return left == 0 ? status : error_set(err, STATUS_INVALID, "byte %zu is at fault", size - left);
}

/* With no early exit, so that it is vectorised. */
static bool is_plain_ascii(const unsigned char *bytes, size_t size)
{
    unsigned char bits = 0;
    for (size_t i = 0; i < size; i++)
        bits |= bytes[i] | (unsigned char)(bytes[i] - 1);
    return bits < 0x80;
}

/* Text has no NUL, whereas UTF-16 that is taken for UTF-8 may be valid otherwise. u8_check alone would take a
 * fifth of the time that a table of numbers needs. */
static const unsigned char *find_invalid_byte(struct mapping text)
{
    enum { BLOCK_BYTES = 4096 };
    const unsigned char *invalid = NULL, *end = text.bytes + text.size;
    for (const unsigned char *at = text.bytes, *next; !invalid && at < end; at = next) {
        for (next = at + size_min(BLOCK_BYTES, (size_t)(end - at)); next < end && *next >= 0x80;)
            next++;
        if (!is_plain_ascii(at, (size_t)(next - at))) {
            const unsigned char *nul = memchr(at, '\0', (size_t)(next - at));
            invalid = u8_check(at, (size_t)((nul ? nul : next) - at));
            invalid = invalid ? invalid : nul;
        }
    }
    return invalid;
}

static enum status check_utf8(struct mapping text, struct error *err)
{
    const unsigned char *invalid = find_invalid_byte(text);
    if (!invalid)
        return STATUS_OK;

    size_t line = 1;
    for (const unsigned char *at = text.bytes; at < invalid; at++)
        line += *at == '\n';
    return error_set(err, STATUS_INVALID, "line %zu has the byte 0x%02X", line, *invalid);
}

static bool has_bom(struct mapping text)
{
    return mapping_begins_with(text, UTF8_BOM, strlen(UTF8_BOM));
}

enum status contents_decode(struct contents *contents, const char *encoding, const char *source_key,
                            struct error *err)
{
    enum status status = contents_unpack(contents, err);
    if (status == STATUS_OK)
        status = magic_refuse(contents->view, err);
    if (status != STATUS_OK)
        return status;

    bool had_utf8_bom = has_bom(contents->view);
    if (*encoding) {
        iconv_t converter = iconv_open("UTF-8", encoding);
        if ((intptr_t)converter == -1)
            return error_set(err, STATUS_INVALID,
                             "there is no encoding %s; `iconv -l` lists them, such as latin1 and utf-16le",
                             format_quoted(encoding).string);
        status = convert(contents, converter, err);
        iconv_close(converter);
    }

    struct mapping *text = &contents->view;
    if (status == STATUS_OK && (had_utf8_bom ? !has_bom(*text) : mapping_begins_with(*text, SWAPPED_BOM, 3)))
        status = error_set(err, STATUS_INVALID, "its byte order mark is another encoding's");
    if (has_bom(*text))
        *text = (struct mapping){text->bytes + strlen(UTF8_BOM), text->size - strlen(UTF8_BOM)};
    if (status == STATUS_OK && text->size > 0)
        status = check_utf8(*text, err);
    if (status != STATUS_INVALID)
        return status;

    const struct error cause = *err;
    return error_set(err, status,
                     "is not text in %s: %s; save it as UTF-8, or set %s.encoding to the one that it has, "
                     "such as windows-1252 or utf-16",
                     *encoding ? encoding : "UTF-8", cause.message, source_key);
}

enum status contents_unify_line_ends(struct contents *contents, struct error *err)
{
    const unsigned char *at = contents->view.bytes, *end = at + contents->view.size;
    const unsigned char *first_feed = memchr(at, '\n', contents->view.size);
    if (!memchr(at, '\r', (size_t)((first_feed ? first_feed : end) - at)))
        return STATUS_OK;

    struct spool spool;
    enum status status = spool_open(&spool, err);
    if (status != STATUS_OK)
        return status;

    for (const unsigned char *cr; (cr = memchr(at, '\r', (size_t)(end - at))); at = cr + 1) {
        spool_write(&spool, at, (size_t)(cr - at));
        if (cr + 1 == end || cr[1] != '\n')
            spool_write(&spool, "\n", 1);
    }
    spool_write(&spool, at, (size_t)(end - at));

    struct mapping text;
    status = spool_finish(&spool, &text, err);
    contents_replace(contents, text);
    return status;
}

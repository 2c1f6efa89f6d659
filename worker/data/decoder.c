#include "worker/data/decoder.h"

#include "base/memory.h"
#include "base/numbers.h"
#include "base/spool.h"
#include "worker/data/gzip.h"

#include <errno.h>
#include <iconv.h>
#include <string.h>
#include <zlib.h>

enum { PIECE_BYTES = 64 << 10 };

static const struct mark {
    const char *bytes, *encoding;
    size_t size;
} marks[] = {
    {"\xEF\xBB\xBF", "UTF-8", 3}, {"\xFF\xFE\0\0", "UTF-32LE", 4}, {"\0\0\xFE\xFF", "UTF-32BE", 4},
    {"\xFF\xFE", "UTF-16LE", 2},  {"\xFE\xFF", "UTF-16BE", 2},
};

static bool begins_with(struct mapping file, const char *bytes, size_t size)
{
    return file.size >= size && memcmp(file.bytes, bytes, size) == 0;
}

/* With no mark, UTF-16 shows by the zero halves of its digits and delimiters. NULL if nothing shows. */
static const char *recognise(struct mapping *text)
{
    for (const struct mark *mark = marks; mark < marks + COUNT_OF(marks); mark++) {
        if (begins_with(*text, mark->bytes, mark->size)) {
            *text = (struct mapping){text->bytes + mark->size, text->size - mark->size};
            return mark->encoding;
        }
    }

    size_t zeros[2] = {0}, length = size_min(text->size, 4096);
    for (size_t i = 0; i < length; i++)
        zeros[i % 2] += text->bytes[i] == 0;
    return zeros[1] > length / 4 ? "UTF-16LE" : zeros[0] > length / 4 ? "UTF-16BE" : NULL;
}

/* With no spool it only checks. Returns how many bytes are good. */
static size_t convert(struct mapping text, const char *encoding, struct spool *spool)
{
    iconv_t converter = iconv_open("UTF-8", encoding);
    if ((intptr_t)converter == -1)
        return 0;

    char *in = (char *)text.bytes, piece[PIECE_BYTES];
    size_t left = text.size;
    for (bool has_more = left > 0; has_more;) {
        char *out = piece;
        size_t room = sizeof piece;
        has_more = iconv(converter, &in, &left, &out, &room) == (size_t)-1 && errno == E2BIG;
        if (spool)
            spool_write(spool, piece, sizeof piece - room);
    }
    iconv_close(converter);
    return text.size - left;
}

static enum status replace(struct decoded *decoded, struct spool *spool, struct error *err)
{
    file_unmap(&decoded->owned);
    enum status status = spool_finish(spool, &decoded->owned, err);
    decoded->text = decoded->owned;
    return status;
}

static enum status unpack(const char *path, struct decoded *decoded, struct error *err)
{
    struct spool spool;
    enum status status = spool_open(&spool, err);
    if (status != STATUS_OK)
        return status;

    char piece[PIECE_BYTES];
    gzFile file = gzopen(path, "rbe");
    int size;
    while ((size = gzread(file, piece, sizeof piece)) > 0)
        spool_write(&spool, piece, (size_t)size);

    bool is_whole = gzclose(file) == Z_OK && size == 0;
    status = replace(decoded, &spool, err);
    return is_whole ? status : error_set(err, STATUS_INVALID, "the gzip stream is truncated or corrupt");
}

static enum status recode(struct decoded *decoded, struct error *err)
{
    if (begins_with(decoded->text, "PK\3\4", 4) || begins_with(decoded->text, "\xD0\xCF\x11\xE0", 4))
        return error_set(err, STATUS_INVALID, "is a workbook or an archive, and not text; save it as CSV");

    const char *encoding = recognise(&decoded->text);
    size_t size = decoded->text.size;
    if ((!encoding || strcmp(encoding, "UTF-8") == 0) && convert(decoded->text, "UTF-8", NULL) == size)
        return STATUS_OK;

    struct spool spool;
    enum status status = spool_open(&spool, err);
    if (status != STATUS_OK)
        return status;

    size_t good = convert(decoded->text, encoding ? encoding : "CP1252", &spool);
    status = replace(decoded, &spool, err);
    return good == size ? status
                        : error_set(err, STATUS_INVALID, "is not text in %s: byte %zu is at fault",
                                    encoding ? encoding : "UTF-8, UTF-16 or Windows-1252", good);
}

enum status decode_file(const char *path, struct decoded *out, struct error *err)
{
    *out = (struct decoded){0};
    enum status status = file_map(path, &out->owned, err);
    if (status != STATUS_OK)
        return status;

    out->text = out->owned;
    if (gzip_detect(out->text))
        status = unpack(path, out, err);
    if (status == STATUS_OK)
        status = recode(out, err);
    if (status != STATUS_OK)
        file_unmap(&out->owned);
    return status == STATUS_OK ? status : error_wrap(err, status, "%s", path);
}

#include "worker/data/format/magic.h"

#include "base/memory.h"

#define AT(offset, bytes) offset, bytes, sizeof(bytes) - 1
#define UNPACK "unpack it first"
#define CONVERT "save it as CSV, NPY or safetensors"

static const struct format {
    size_t offset;
    const char *bytes;
    size_t size;
    const char *name, *remedy;
} formats[] = {
    {AT(0, "\x1F\x8B\x08"), "compressed with gzip", UNPACK},
    {AT(4, "1AY&SY"), "compressed with bzip2", UNPACK},
    {AT(0, "\3757zXZ\0"), "compressed with xz", UNPACK},
    {AT(0, "\x5D\0\0\x80\0\xFF"), "compressed with lzma", UNPACK},
    {AT(0, "\x28\xB5\x2F\xFD"), "compressed with zstd", UNPACK},
    {AT(0, "\x04\x22\x4D\x18"), "compressed with lz4", UNPACK},
    {AT(0, "7z\xBC\xAF\x27\x1C"), "a 7z archive", UNPACK},
    {AT(257, "ustar\0"), "a tar archive", UNPACK},
    {AT(257, "ustar  \0"), "a tar archive", UNPACK},
    {AT(0, "PK\3\4"), "a zip archive, as a workbook or a file of torch.save is", "unzip it, or " CONVERT},
    {AT(0, "\xD0\xCF\x11\xE0"), "an Excel workbook or a Word document", "save it as CSV or text"},
    {AT(0, "%PDF-1."), "a PDF", "save it as text"},
    {AT(0, "{\\rtf1"), "RTF", "save it as plain text"},
    {AT(0, "PAR1\x15"), "Parquet", CONVERT},
    {AT(0, "ARROW1\0"), "an Arrow file", CONVERT},
    {AT(0, "\x89HDF\r\n"), "HDF5", CONVERT},
    {AT(0, "SQLite format 3\0"), "an SQLite database", CONVERT},
    {AT(0, "\x80\x04\x95"), "a pickle", CONVERT},
    {AT(0, "\x80\x05\x95"), "a pickle", CONVERT},
    {AT(0, "\x93NUMPY"), "an NPY file", "give it as x, y or tokens"},
    {AT(0, "\x88\xD8\x34\x01"), "llm.c's tokens, after a header of 1024 bytes", "cut the header off"},
    {AT(0, "\xA1\xD9\x34\x01"), "llm.c's tokens, after a header of 1024 bytes", "cut the header off"},
    {AT(0, "version https://git-lfs"), "a Git LFS pointer", "fetch the file itself with `git lfs pull`"},
};

enum status magic_refuse(struct mapping file, struct error *err)
{
    for (const struct format *format = formats; format < formats + COUNT_OF(formats); format++)
        if (file.size > format->offset &&
            mapping_begins_with((struct mapping){file.bytes + format->offset, file.size - format->offset},
                                format->bytes, format->size))
            return error_set(err, STATUS_INVALID, "is %s; %s", format->name, format->remedy);
    return STATUS_OK;
}

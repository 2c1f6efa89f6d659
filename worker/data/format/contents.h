/* A data file's bytes as its readers want them: unpacked if it is gzipped, and in UTF-8 if it is text. */
#pragma once

#include "base/file.h"

#define CONTENTS_MAX_UNPACKED_BYTES ((size_t)4 << 30)

/* A zeroed one is closed. */
struct contents {
    struct mapping view;  /* what is to be read */
    struct mapping owned; /* holds `view`, unless that is borrowed */
    bool is_copy;         /* so that writing to the file no longer changes it */
};

/* Maps the file as it is. The error names the path, and those of the functions below do not. */
enum status contents_map(const char *path, struct contents *out, struct error *err);
void contents_close(struct contents *contents);

/* Does nothing unless they are gzipped. */
enum status contents_unpack(struct contents *contents, struct error *err);

/* Unpacks them, and leaves UTF-8 with no byte order mark. `encoding` is a name that iconv knows, or empty for
 * UTF-8. `source_key` is the key under which the error advises setting it. */
enum status contents_decode(struct contents *contents, const char *encoding, const char *source_key,
                            struct error *err);

/* If the first line ends in CR or CR LF, as some systems save text, each such ending becomes LF. A stray CR
 * further on is part of the text, and not worth a copy of a large corpus. */
enum status contents_unify_line_ends(struct contents *contents, struct error *err);

/* Replaces the contents with `copy`, which it takes. */
void contents_replace(struct contents *contents, struct mapping copy);

/* Refuses a size that is over the limit. */
enum status contents_check_unpacked_size(size_t bytes, struct error *err);

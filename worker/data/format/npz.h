/* NPZ: a zip archive of NPY files, each named after its array. */
#pragma once

#include "worker/data/format/contents.h"

/* Which array is wanted: the one that the job names, or else the one named as its role, or else the only one.
 */
struct npz_choice {
    const char *name; /* may be empty */
    const char *role; /* the source's key for the file, as "x" */
    const char *source_key;
    bool is_shared; /* another role has the same file, so its only array could be meant for either */
};

bool npz_detect(struct mapping file);

/* Replaces an archive with the NPY file that is chosen. Any other file stays, unless a name was given. */
enum status npz_extract(struct contents *file, struct npz_choice choice, struct error *err);

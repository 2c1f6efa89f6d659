/* Detects a write to a file that is mapped, which would change the samples under a running job. Replacing the
 * file with another of the same name is harmless, and is not reported. */
#pragma once

#include "base/error.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/stat.h>

struct data_stamp {
    char *path;
    struct stat info;
};

/* A zeroed list is empty. */
struct stamps {
    struct data_stamp *items;
    size_t count;
    int64_t next_check;
};

void stamps_add(struct stamps *stamps, const char *path);
void stamps_free(struct stamps *stamps);

/* The error names the file. */
enum status stamps_check(const struct stamps *stamps, struct error *err);

/* Checks only if enough time has passed, so it is cheap enough for each step. */
enum status stamps_check_now_and_then(struct stamps *stamps, struct error *err);

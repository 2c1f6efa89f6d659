/* Detects a write to a file that is mapped, which would change the samples under a running job. Replacing the
 * file with another of the same name is harmless, and is not reported. */
#pragma once

#include "base/error.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/stat.h>

struct mapped_file {
    char *path;
    struct stat info;
};

/* A zeroed list is empty. */
struct mapped_files {
    struct mapped_file *items;
    size_t count;
    int64_t next_check;
};

void mapped_files_add(struct mapped_files *mapped_files, const char *path);
void mapped_files_free(struct mapped_files *mapped_files);

/* The error names the file. */
enum status mapped_files_check(const struct mapped_files *mapped_files, struct error *err);

/* Checks only if enough time has passed, so it is cheap enough for each step. */
enum status mapped_files_check_throttled(struct mapped_files *mapped_files, struct error *err);

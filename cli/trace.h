/* --trace FILE: turns the lines that a job's workers recorded into one file for Perfetto. */
#pragma once

#include "base/error.h"

/* Before the job starts, so that a path that cannot be written costs no run. Accepts NULL. */
enum status trace_check(const char *path, struct error *err);

/* `folder` is the results' OUTPUT_TRACE, or a copy. The trace of a job that failed is of interest too, so
 * this takes the job's `status` and `err`, and returns those unless they are of success. */
enum status trace_export(const char *folder, const char *path, enum status status, struct error *err);

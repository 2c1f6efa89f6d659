/* Finds the files that a job needs on its nodes, and names each within the job's folder there. */
#pragma once

#include "base/error.h"
#include "base/string_list.h"
#include "rpc/proto/scheduler.pb-c.h"

/* Fills the submission's files, and adds each one's local path to `paths`. Rewrites the spec's paths to their
 * names on a node. A file that holds `token` is uploaded only if the job names it. */
enum status submission_pack(Submission *submission, const char *token, struct strings *paths,
                            struct error *err);

/* Finds the files that a job needs on its nodes, and names each within the job's folder there. */
#pragma once

#include "base/error.h"
#include "base/string_list.h"
#include "rpc/proto/scheduler.pb-c.h"

/* Fills the submission's files, and adds where each lies to `paths`. The spec's paths then lead to them. No
 * file that holds `token` goes unless it is named. */
enum status submission_pack(Submission *submission, const char *token, struct strings *paths,
                            struct error *err);

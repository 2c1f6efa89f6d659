/* A job's `env`, whose values may refer to other variables. */
#pragma once

#include "base/error.h"
#include "base/string_list.h"
#include "rpc/job/diagnostics.h"
#include "rpc/proto/job.pb-c.h"

/* Appends each NAME=VALUE to `changes`, which is a list for struct launch. ${OTHER} stands for the value that
 * it has by then, and $${ for a plain ${. A variable's own name needs no braces, and may be unset:
 * PATH=bin:$PATH. */
enum status env_expand(char *const *entries, size_t count, struct strings *changes, struct error *err);

/* Whether NAME=VALUE, or NAME alone, has those bytes as its name. */
bool env_is_named(const char *entry, const char *name, size_t length);

/* Whether those bytes are letters, digits and _ alone. */
bool env_is_name(const char *name, size_t length);

/* Reports an error for each variable that troupe must set itself. */
void env_check(const JobSpec *job, bool runs_here, struct diagnostics *diagnostics);

/* Takes one --env, which is NAME for our own value or NAME=VALUE. It replaces the `env` entry of that name.
 */
void env_pass(JobSpec *job, const char *argument, struct diagnostics *diagnostics);

/* The same for an entry of `passed_env`, which it takes. */
void env_pass_entry(JobSpec *job, char *entry);

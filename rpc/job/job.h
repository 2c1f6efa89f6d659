/* The job file: the text form of a JobSpec. */
#pragma once

#include "base/string_list.h"
#include "base/text.h"
#include "rpc/job/diagnostics.h"
#include "rpc/proto/job.pb-c.h"

/* A label that every node has: the CPU kernels that it computes with. */
#define JOB_KERNELS_LABEL "troupe.kernels"

/* Another, which is not listed: the node's name. */
#define JOB_NODE_LABEL "troupe.node"

enum { JOB_MAX_ARRAY = 10000 };

/* A bare number is minutes to Slurm, and seconds in our other keys. */
#define JOB_TIME_LIMITS \
    { \
        .least = 100, .most = 365 * 86400e3, .needs_unit = true \
    }

/* The source that `predict --input` names has this key in --set, and in errors. */
#define JOB_INPUT_KEY "input"

struct job_text {
    const char *path; /* is named in errors, anchors relative paths, and gives the default name */
    const char *bytes;
    size_t size;
    const char *const *settings; /* KEY=VALUE, applied in order */
    size_t setting_count;
    char *const *command; /* if set, the key of that name; NULL last */
    const char *home;     /* for ~, in place of HOME */
};

/* Adds every error that the text alone shows to `diagnostics`, which starts zeroed and keeps the document, so
 * that later checks get lines too. Returns NULL if the text is unreadable. Otherwise every section exists,
 * and every key that diagnostics_cover clears is usable. The caller calls message_free. */
JobSpec *job_parse(const struct job_text *text, struct diagnostics *diagnostics);

/* As job_parse, for the file `text.path`, which is stdin if it is "-", or with `text.command` for no file. */
JobSpec *job_read(struct job_text text, struct diagnostics *diagnostics);

/* Calls `visit` for each path that a worker opens, with its dotted key. It may replace the path. */
void job_visit_paths(JobSpec *job, void (*visit)(void *context, const char *key, char **path), void *context);

/* Whether `submit` uploads the file at that path. */
bool job_uploads(const JobSpec *job, const char *path);

/* Whether each worker has only a part of a GPU. */
static inline bool job_shares_gpus(const JobSpec *job)
{
    return job->resources->gpus > 0 && job->resources->gpus < 1;
}

/* Gives each worker a GPU, and trains there. */
void job_use_gpus(JobSpec *job);

/* Whether a command's job file or --set has that key. */
bool job_was_given(const JobSpec *job, const char *key);

bool job_is_by_file(const JobSpec *job);

/* The number of lanes that its training sources are assigned to: 1 unless it is sharded by file. */
size_t job_lanes(const JobSpec *job);

/* Appends YAML that parses back to the same job from any folder. */
void job_write(const JobSpec *job, struct text *out);

/* The dotted key of one of `count` sources, which the caller frees. */
char *job_source_key(const char *key, size_t index, size_t count);

/* Reports an error in one of a source's files. `key` is the source's, and `part` is the file's, as "x". */
void job_source_report(struct diagnostics *diagnostics, const char *key, const char *part,
                       const struct error *err);

/* The file that has the source's inputs. */
const char *job_source_path(const SourceSpec *spec);

/* NULL if none of the sources is a table. */
const SourceSpec *job_first_table(SourceSpec *const *specs, size_t count);

/* Applies settings such as "input.encoding=latin1" to a source that has its file. */
void job_read_input_options(SourceSpec *spec, const struct strings *settings,
                            struct diagnostics *diagnostics);

/* Appends the reference of keys: aligned text, or a Markdown table. */
void job_describe_keys(bool markdown, struct text *out);

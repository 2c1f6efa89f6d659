/* The one table of the job file's keys. It drives reading, checking, printing and help. */
#pragma once

#include "base/scalar.h"
#include "base/text.h"
#include "rpc/job/diagnostics.h"

#include "rpc/proto/job.pb-c.h"

enum { JOB_FORMAT_VERSION = 1, JOB_MAX_WORKERS = 1024 };

#define WORDS(...) ((const char *const[]){__VA_ARGS__, NULL})

struct key;

/* A field of a JobSpec or of a message within it. */
struct field {
    void *value;
    size_t *count; /* of a repeated one; otherwise NULL */
    size_t size;   /* of what `value` points to */
};

struct key_reader {
    struct diagnostics *diagnostics;
    JobSpec *job; /* whose `folder` is set */
};

struct key_type {
    /* `node` is not null. Leaves the field alone if it reports an error. */
    void (*read)(const struct key_reader *reader, const struct key *key, const struct node *node,
                 struct field field);

    /* Appends one line's worth of YAML, or nothing if the field is not set. */
    void (*write)(const struct key *key, struct field field, struct text *out);

    /* As "a number above 0". */
    struct short_string (*describe)(const struct key *key);
};

struct key {
    const char *name; /* dotted; also the path of its field in JobSpec */
    const struct key_type *type;
    const char *fallback; /* YAML; NULL if it has none */
    const char *help;
    bool required;

    int64_t least, most;           /* whole numbers */
    struct bounds bounds;          /* numbers and times */
    const char *const *choices;    /* NULL last */
    const char *const *optimizers; /* that take this key; NULL for any */
};

extern const struct key job_keys[];
extern const size_t job_key_count;

/* Creates the messages on the way to it. */
struct field key_field(const struct key *key, ProtobufCMessage *job);

bool key_is_for_models(const struct key *key);          /* and for a command only once its program attaches */
bool key_is_replaced_by_command(const struct key *key); /* so no program can take it */
bool key_applies(const struct key *key, const char *optimizer);

/* parse.c. Reports the keys in the diagnostics' document that a job does not have. */
void keys_check_names(struct diagnostics *diagnostics);

/* Reads `node`, or if that is NULL the key's default, into a field that is not set. */
void key_read(const struct key_reader *reader, const struct key *key, const struct node *node);

/* resolve.c */
void job_resolve(JobSpec *job, struct diagnostics *diagnostics);

/* naming.c. The caller frees each. A command, which ends with NULL, is named after its script. */
char *name_of_file(const char *path);
char *name_of_command(char *const *command);

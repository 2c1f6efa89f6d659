/* The keys of a command whose program attaches. Those that the job file or --set gave come first, then the
 * program's keywords, and last the defaults. */
#pragma once

#include "rpc/job/job.h"

/* Among a program's accepted keys: it uses a library that would wait for torchrun's rendezvous, to which no
 * newcomer's peers will come. */
#define KEYWORD_NO_RENDEZVOUS "no-rendezvous"

struct keywords {
    const char *text;        /* as a job file's */
    const char *folder;      /* what its relative paths start from */
    struct strings accepted; /* the training keys that the program can act on */
    const char *verb;        /* that started the job, for advice: "run" or "submit" */
};

/* `command` may already have been resolved for another program. On success the caller calls message_free on
 * *out. */
enum status keywords_resolve(const JobSpec *command, const struct keywords *keys, JobSpec **out,
                             struct error *err);

/* Names the first key that two of a job's programs do not agree on. */
enum status keywords_compare(const JobSpec *first, const JobSpec *later, struct error *err);

/* Appends a list of what the command was given that only a program can take up, if there is anything. */
void command_list_training_keys(const JobSpec *command, struct text *out);

/* Appends the line that starts the command, with `setting` unless that is NULL. */
void command_advise_launch(const JobSpec *command, const char *verb, const char *setting, struct text *out);

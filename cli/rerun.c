/* `troupe rerun`. It reads the job again from the text and the settings that it was submitted with, and so
 * gets what `submit` would have, had it been given the new settings too. The files stay on the scheduler. */
#include "base/path.h"
#include "cli/preflight.h"
#include "cli/submit.h"
#include "rpc/client/download.h"
#include "rpc/job/env.h"
#include "rpc/job/job.h"
#include "rpc/job/secrets.h"
#include "rpc/proto/message.h"

#include <stdlib.h>
#include <string.h>

struct rerun {
    struct remote *remote;
    const JobSpec *original;
    const char *other_owner; /* empty if the job is the caller's */
    FileList *uploads;
    JobSpec *job;
    struct diagnostics diagnostics;
};

static void parse_again(struct rerun *rerun)
{
    const JobSource *source = rerun->original->source;
    struct strings settings = {0}, command = {0};
    for (size_t i = 0; i < source->n_settings; i++)
        strings_add(&settings, string_copy(source->settings[i]));
    preflight_list_settings(rerun->remote->arguments, &settings);
    for (size_t i = 0; i < source->n_command; i++)
        strings_add(&command, string_copy(source->command[i]));
    strings_add(&command, NULL);

    struct job_text text = {source->path,     source->text.len > 0 ? (const char *)source->text.data : "",
                            source->text.len, (const char *const *)settings.items,
                            settings.count,   source->n_command > 0 ? command.items : NULL,
                            source->home};
    rerun->job = job_parse(&text, &rerun->diagnostics);
    rerun->diagnostics.file = NULL; /* which is on another machine */
    strings_free(&command);
    strings_free(&settings);
}

static bool is_set_anew(const struct rerun *rerun, const char *key)
{
    const struct strings *settings = &rerun->remote->arguments->lists[FLAG_SET];
    for (size_t i = 0; i < settings->count; i++)
        if (strncmp(settings->items[i], key, strlen(key)) == 0)
            return true;
    return false;
}

/* Files */

static bool was_uploaded(const struct rerun *rerun, const char *name)
{
    for (size_t i = 0; i < rerun->uploads->n_entries; i++)
        if (strcmp(rerun->uploads->entries[i]->name, name) == 0)
            return true;
    return false;
}

/* A path that a new setting has brought must be among the job's files. */
static void point_at_upload(void *context, const char *key, char **path)
{
    struct rerun *rerun = context;
    const JobSource *source = rerun->original->source;
    for (size_t i = 0; i < source->n_uploaded; i++) {
        if (strcmp(source->uploaded[i]->local, *path) == 0) {
            message_set_string(path, string_copy(source->uploaded[i]->on_node));
            return;
        }
    }
    if (!job_uploads(rerun->job, *path))
        return;

    const char *name = path_below(rerun->job->folder, *path);
    while (name && strncmp(name, "./", 2) == 0)
        name += 2;
    if (name && was_uploaded(rerun, name))
        message_set_string(path, string_format("./%s", name));
    else
        diagnostics_add(
            &rerun->diagnostics, key,
            "%s is not among the job's files, and a rerun uploads none; `troupe fetch --code` brings "
            "them here, to submit with it",
            format_quoted(name ? name : *path).string);
}

static void point_at_uploads(struct rerun *rerun)
{
    JobSpec *job = rerun->job;
    job_visit_paths(job, point_at_upload, rerun);
    if (job->requirements && *job->requirements->file)
        point_at_upload(rerun, "requirements", &job->requirements->file);
    if (is_set_anew(rerun, "files"))
        diagnostics_add(&rerun->diagnostics, "files", "a rerun has the files that the job had");

    const JobSource *source = rerun->original->source;
    for (size_t i = 0; i < source->n_uploaded; i++)
        *MESSAGE_APPEND(job->source, uploaded) = message_copy(source->uploaded[i]);
}

/* Flags */

/* Or whoever wrote the job would choose which of an administrator's variables it gets. */
static void check_secrets_are_offered(struct rerun *rerun)
{
    const JobSpec *job = rerun->job;
    for (size_t i = 0; *rerun->other_owner && i < job->n_secrets; i++)
        if (!strings_have(&rerun->remote->arguments->lists[FLAG_SECRET], job->secrets[i]))
            diagnostics_add(&rerun->diagnostics, "secrets",
                            "the job is %s's, who could read your %s; name it with --secret if you mean that",
                            rerun->other_owner, format_quoted(job->secrets[i]).string);
}

/* The scheduler has the values of the job's --env, and fills in each that is only named. */
static void take_environment(struct rerun *rerun)
{
    JobSpec *job = rerun->job;
    for (size_t i = 0; i < rerun->original->n_passed_env; i++)
        env_pass_entry(job, string_copy(rerun->original->passed_env[i]));
    for (size_t i = 0; !is_set_anew(rerun, "secrets") && i < rerun->original->n_secrets; i++)
        secrets_add(job, rerun->original->secrets[i]);

    preflight_take_flags(job, rerun->remote->arguments, &rerun->diagnostics);
    check_secrets_are_offered(rerun);
    secrets_take(job, &rerun->diagnostics);
    env_check(job, false, &rerun->diagnostics);
}

static enum status choose_resumed(struct rerun *rerun, struct error *err)
{
    const char *from = rerun->remote->arguments->values[FLAG_RESUME];
    if (!from) {
        rerun->job->resumed_job = rerun->original->resumed_job;
        rerun->job->resume = string_copy(rerun->original->resume);
        return STATUS_OK;
    }

    if (strcmp(from, "none") == 0)
        return STATUS_OK;

    struct job_ids found = {0};
    enum status status = jobs_find(&rerun->remote->client, from, NAMES_NEWEST, false, &found, err);
    rerun->job->resumed_job = found.count > 0 ? found.items[0] : 0;
    free(found.items);
    return status == STATUS_OK ? status : error_wrap(err, status, "--resume");
}

/* One job of an array keeps its index, and stays in that array. */
static Submission *describe(const struct rerun *rerun, const Submission *original)
{
    Submission *submission = submission_of_job(rerun->job, rerun->job);
    submission->rerun_of = rerun->remote->job;
    submission->array = original->array ? message_copy(original->array) : NULL;
    return submission;
}

static enum status submit_again(struct rerun *rerun, const Submission *original, struct error *err)
{
    parse_again(rerun);
    if (rerun->job)
        take_environment(rerun);

    /* Its job.yaml has the paths as they were typed. */
    Submission *submission = rerun->diagnostics.count == 0 ? describe(rerun, original) : NULL;
    if (submission) {
        message_free(rerun->job);
        rerun->job = submission->spec;
        point_at_uploads(rerun);
    }

    enum status status = preflight_report(&rerun->diagnostics, err);
    if (status == STATUS_OK && submission)
        status = choose_resumed(rerun, err);
    if (status == STATUS_OK && submission)
        status = submit_and_follow(rerun->remote, submission, 0, err);
    message_free(submission ? (void *)submission : rerun->job);
    return status;
}

static enum status rerun_job(struct remote *remote, struct error *err)
{
    void *reply;
    enum status status = client_ask_about_job(&remote->client, "Original", remote->job, &reply, err);
    if (status != STATUS_OK)
        return status;

    const Submission *original = reply;
    struct rerun rerun = {remote, original->spec, .other_owner = original->owner};
    FileQuery query = FILE_QUERY__INIT;
    query.source = FILE_SOURCE__UPLOADS;
    query.job = remote->job;
    status = original->spec->source
                 ? client_list(&remote->client, &query, &rerun.uploads, err)
                 : error_set(err, STATUS_FAILED,
                             "job %u cannot be run again: it is an actor, or an earlier release submitted it",
                             remote->job);
    if (status == STATUS_OK)
        status = submit_again(&rerun, original, err);
    message_free(rerun.uploads);
    message_free(reply);
    return status;
}

const struct command command_rerun = {
    .name = "rerun",
    .usage = "JOB [--set KEY=VALUE]... [--resume JOB] [--after JOB]... [--array LIST] [--wait]",
    .summary = "queues a job again, with the same code and files, and prints the new id",
    .details =
        "Submits the code, files, keys and --env values of an earlier job again, from any machine. It starts from\n"
        "where that one started, unless --resume names a job to go on from, or is none. Secrets are not kept, so\n"
        "export them again.",
    .flags = TAKES(JOB_NAME) | TAKES(SET) | TAKES(ENV) | TAKES(SECRET) | TAKES(RESUME) | TAKES(AFTER) |
             TAKES(ARRAY) | TAKES(WAIT) | TAKES(CLUSTER),
    .operand_count = 1,
    .act = rerun_job,
    .names_jobs = NAMES_NEWEST,
};

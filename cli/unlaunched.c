/* `troupe _host`: the scheduler of a program that was started with no launcher, and trains in its own
 * process. The program starts this as its child, writes its keys to our stdin, and reads its ticket from our
 * stdout. */
#include "base/file.h"
#include "cli/command.h"
#include "cli/local.h"
#include "cli/resume.h"
#include "rpc/job/document.h"
#include "rpc/job/keywords.h"
#include "rpc/proto/message.h"
#include "scheduler/scheduler.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

/* How the program was started, with NULL last. If that cannot be read, it is only `name`. */
static void read_parent_command(const char *name, struct strings *words)
{
    struct text line = {0};
    char *path = string_format("/proc/%d/cmdline", getppid());
    file_read(path, DOCUMENT_MAX_BYTES, &line, &(struct error){0});
    for (size_t at = 0; at < line.length; at += strlen(line.data + at) + 1)
        strings_add(words, string_copy(line.data + at));
    if (words->count == 0)
        strings_add(words, string_copy(name));
    strings_add(words, NULL);
    free(path);
    text_free(&line);
}

static void refuse_requirements(const JobSpec *job, struct diagnostics *diagnostics)
{
    diagnostics_add(diagnostics, "requirements",
                    "this program is already running; start it with `troupe run -n %" PRId64
                    " -r FILE -- ...`",
                    job->workers->max);
}

static void refuse_several_workers(const JobSpec *job, struct diagnostics *diagnostics)
{
    struct text line = {0};
    command_advise_launch(job, "run", NULL, &line);
    diagnostics_add(diagnostics, "workers", "with no launcher a program trains alone; start it with `%s`",
                    line.data);
    text_free(&line);
}

static enum status read_keywords(struct text *out, struct error *err)
{
    enum status status = file_read("/dev/stdin", DOCUMENT_MAX_BYTES, out, err);
    if (status == STATUS_OK && out->length == 0)
        text_printf(out, "{}");
    return status;
}

/* The keywords count as a job file, so those about placement are accepted too. They have nothing to act on.
 * Nothing could start the program again. The caller frees *out, even after a failure. */
static enum status make_job(const char *name, const struct text *keywords, JobSpec **out, struct error *err)
{
    static const char *const settings[] = {"recovery.max_restarts=0"};
    struct strings command = {0};
    struct diagnostics diagnostics = {0};
    read_parent_command(name, &command);
    struct job_text text = {"keywords", keywords->data,     keywords->length,
                            settings,   COUNT_OF(settings), .command = command.items};
    JobSpec *job = *out = job_parse(&text, &diagnostics);
    if (job && diagnostics.count == 0 && job->requirements)
        refuse_requirements(job, &diagnostics);
    if (job && diagnostics.count == 0 && job->workers->max > 1)
        refuse_several_workers(job, &diagnostics);
    if (job && !job_was_given(job, "name")) {
        free(job->name);
        job->name = string_copy(name);
    }

    enum status status = diagnostics_status(&diagnostics, err);
    diagnostics_free(&diagnostics);
    strings_free(&command);
    return job ? status : STATUS_INVALID;
}

/* Takes the job. The program has whatever this machine has, and picks its own GPU. */
static Submission *make_submission(JobSpec *job)
{
    struct text yaml = {0};
    job_write(job, &yaml);
    job->resources->gpus = 0;
    job->resources->memory = 0;
    while (job->n_labels > 0)
        free(job->labels[--job->n_labels]);

    Submission *submission = message_create(&submission__descriptor);
    submission->kind = JOB_KIND__COMMAND;
    submission->spec = job;
    submission->description = yaml.data;
    return submission;
}

/* The program may read its pipe to the end. */
static void hand_over_ticket(const char *results, const char *ticket)
{
    fprintf(stderr, "results in %s\n", results);
    printf("%s\n", ticket);
    fflush(stdout);
    dup2(STDERR_FILENO, STDOUT_FILENO);
}

static enum status host(const struct arguments *arguments, struct error *err)
{
    const char *const *given = arguments->values;
    if (!given[FLAG_NAME] || !*given[FLAG_NAME])
        return error_set(err, STATUS_INVALID, "usage: troupe _host %s", command_host.usage);

    /* That signal also comes when the thread that started us ends. The scheduler watches the process. */
    prctl(PR_SET_PDEATHSIG, 0);

    JobSpec *job = NULL;
    char *folder = given[FLAG_OUT] ? string_copy(given[FLAG_OUT]) : NULL;
    struct text keywords = {0};
    enum status status = read_keywords(&keywords, err);
    if (status == STATUS_OK)
        status = make_job(given[FLAG_NAME], &keywords, &job, err);
    text_free(&keywords);
    if (status == STATUS_OK && given[FLAG_RESUME])
        status = resume_choose(job, given[FLAG_RESUME], true, NULL, 0, err);
    if (status == STATUS_OK && !folder)
        status = local_claim_folder(job->name, &folder, err);

    if (status == STATUS_OK)
        status = scheduler_serve_parent(make_submission(job), folder, hand_over_ticket, err);
    else
        message_free(job);
    free(folder);
    return status;
}

const struct command command_host = {.name = "_host",
                                     .usage = "--name NAME [--out DIR] [--resume FROM]",
                                     .details = INTERNAL_DETAILS,
                                     .flags = TAKES(NAME) | TAKES(OUT) | TAKES(RESUME),
                                     .run = host};

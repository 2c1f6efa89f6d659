#include "cli/plugin_test.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "base/process.h"
#include "cli/plugin_new.h"
#include "cli/plugin_outcome.h"
#include "plugins/loader/plugin.h"
#include "rpc/job/outputs.h"
#include "rpc/job/values.h"

#include <troupe/callback.h>

#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { RUN_TIMEOUT_S = 60, MIN_STEPS = 4, MAX_SHOWN = 6, MAX_LOG_BYTES = 1 << 20, MAX_LOG_LINES = 120 };

/* Three workers with one mirror are the fewest whose state is partitioned. The model is just large enough
 * that they cut a tensor. */
static const char job_text[] =
    "name: plugin-test\n"
    "device: cpu\n"
    "model: {plugin: mlp, sizes: [4, 96, 96, 3]}\n"
    "data:\n"
    "  train: {x: x.npy, y: y.npy}\n"
    "  val: {x: x.npy, y: y.npy}\n"
    "optimizer: {name: adamw, lr: 0.01}\n"
    "trainer: {max_epochs: 4, batch_size: 64, micro_batch_size: 8, exact: true, log_every: 1}\n"
    "checkpoint: {every_steps: 1, keep: 1000000}\n"
    "recovery: {mirrors: 1, stall_timeout: 15s}\n";

struct test {
    struct plugin plugin;
    char *folder;
    struct text callback; /* as YAML */
    const struct strings *settings;

    struct outcome expected;
    struct strings varying, varying_by_size; /* the second has the first too */
    bool has_differed;
};

struct scenario {
    const char *title, *folder, *workers;
    int kills;              /* see plugins/testing/disturb.c */
    int64_t resumed_step;   /* of the undisturbed run's checkpoint, or 0 */
    bool keeps_its_workers; /* so what depends on their number can be compared */
    bool is_unpartitioned;
};

/* One run */

static void list_arguments(const struct test *test, const struct scenario *scenario, struct strings *out)
{
    char *disturb = path_in_library("testing/disturb.so");
    char *marks = string_format("%s/%s.killed", test->folder, scenario->folder);
    struct text callbacks = {0};
    text_printf(&callbacks, "--set=callbacks=[%s, {plugin: ", test->callback.data);
    value_write_string(disturb, &callbacks);
    text_printf(&callbacks, ", kills: %d, steps: %" PRId64 ", marks: ", scenario->kills,
                test->expected.last_step);
    value_write_string(marks, &callbacks);
    text_printf(&callbacks, "}]");
    free(marks);
    free(disturb);

    strings_add(out, path_of_program());
    strings_add(out, string_copy("run"));
    strings_add(out, path_join(test->folder, "job.yaml"));
    strings_add(out, string_format("--out=%s/%s", test->folder, scenario->folder));
    for (size_t i = 0; i < test->settings->count; i++)
        strings_add(out, string_format("--set=%s", test->settings->items[i]));
    strings_add(out, text_release(&callbacks));
    strings_add(out, string_format("--set=workers=%s", scenario->workers));
    strings_add(out, string_format("--set=recovery.max_restarts=%d", scenario->kills));
    if (scenario->is_unpartitioned)
        strings_add(out, string_copy("--set=trainer.zero_stage=0"));
    if (scenario->resumed_step > 0)
        strings_add(out, string_format("--resume=%s/undisturbed/" OUTPUT_CHECKPOINTS "/step-%" PRId64,
                                       test->folder, scenario->resumed_step));
    strings_add(out, NULL);
}

/* A second SIGINT has `troupe run` kill its workers. */
static enum status await_run(pid_t pid, struct error *err)
{
    enum { POLL_US = 2000, REPEAT_US = 200000 };
    int64_t deadline = clock_milliseconds() + INT64_C(1000) * RUN_TIMEOUT_S;
    int wait_status = 0;
    bool is_late = false;
    while (waitpid(pid, &wait_status, WNOHANG) == 0) {
        is_late = clock_milliseconds() > deadline;
        if (is_late)
            kill(pid, SIGINT);
        usleep(is_late ? REPEAT_US : POLL_US);
    }

    if (is_late)
        return error_set(err, STATUS_FAILED, "did not end within %d s", RUN_TIMEOUT_S);
    bool is_refused = WIFEXITED(wait_status) && WEXITSTATUS(wait_status) == 2;
    return wait_status == 0 ? STATUS_OK
                            : error_set(err, is_refused ? STATUS_INVALID : STATUS_FAILED, "failed");
}

/* Where the error names a rank, the other ranks' lines only repeat that one's. */
static bool is_worth_showing(const char *line, long failed_rank)
{
    if (strncmp(line, "[rank ", strlen("[rank ")) == 0)
        return failed_rank < 0 || strtol(line + strlen("[rank "), NULL, 10) == failed_rank;
    return strncmp(line, "step ", strlen("step ")) != 0;
}

static void print_end_of_log(const char *path)
{
    char *log = memory_new(MAX_LOG_BYTES + 1, 1), *rest;
    size_t size = file_size(path);
    file_read_at(path, size - size_min(size, MAX_LOG_BYTES), log, MAX_LOG_BYTES);
    const char *error = strstr(log, "\ntroupe: rank ");
    long failed_rank = error ? strtol(error + strlen("\ntroupe: rank "), NULL, 10) : -1;

    const char **lines = NULL;
    size_t count = 0;
    for (const char *line = strtok_r(log, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest))
        if (is_worth_showing(line, failed_rank))
            *APPEND(lines, count) = line;
    for (size_t i = count - size_min(count, MAX_LOG_LINES); i < count; i++)
        printf("    %s\n", lines[i]);
    free(lines);
    free(log);
}

static enum status launch_run(const struct strings *arguments, const char *log, struct error *err)
{
    int fd = open(log, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    if (fd < 0)
        return error_set_errno(err, STATUS_FAILED, "create %s", log);

    pid_t pid;
    struct launch launch = {(const char *const *)arguments->items,
                            .environment = (const char *[]){NULL},
                            .output = fd,
                            .errors = fd,
                            .orphan_signal = SIGTERM,
                            .is_external = true};
    enum status status = process_launch(&launch, &pid, err);
    close(fd);
    return status == STATUS_OK ? await_run(pid, err) : status;
}

/* It prints a failure. Whatever it returns, the caller calls outcome_free. */
static enum status run(const struct test *test, const struct scenario *scenario, struct outcome *out)
{
    struct error err;
    struct strings arguments = {0};
    list_arguments(test, scenario, &arguments);
    char *results = path_join(test->folder, scenario->folder), *log = string_format("%s.log", results);
    enum status status = launch_run(&arguments, log, &err);
    if (status == STATUS_OK)
        status = outcome_read(results, out, &err);
    if (status == STATUS_OK && out->lost_workers > (size_t)scenario->kills)
        status = error_set(&err, STATUS_FAILED, "lost a worker that the test had not killed");
    if (status == STATUS_OK && scenario->kills > 0 && out->lost_workers == 0)
        status = error_set(&err, STATUS_FAILED, "ended before the test could kill a worker");

    if (status != STATUS_OK) {
        printf("%s: %s\n", scenario->title, err.message);
        print_end_of_log(log);
    }
    free(log);
    free(results);
    strings_free(&arguments);
    return status;
}

/* The scenarios */

/* Adds what differs in another undisturbed run. */
static enum status find_varying(const struct test *test, const struct scenario *scenario,
                                struct strings *titles)
{
    struct outcome other = {0};
    enum status status = run(test, scenario, &other);
    if (status == STATUS_OK)
        outcomes_compare((struct comparison){&test->expected, &other, -1}, titles, NULL);
    outcome_free(&other);
    return status;
}

static void print_titles(const char *heading, const struct strings *titles, size_t first)
{
    if (titles->count > first)
        printf("    %s:", heading);
    for (size_t i = first; i < titles->count && i < first + MAX_SHOWN; i++)
        printf("%s %s", i > first ? "," : "", titles->items[i]);
    if (titles->count > first)
        puts(titles->count > first + MAX_SHOWN ? ", and more" : "");
}

static void copy_titles(const struct strings *from, struct strings *to)
{
    for (size_t i = 0; i < from->count; i++)
        strings_add(to, string_copy(from->items[i]));
}

static enum status run_undisturbed(struct test *test)
{
    enum status status =
        run(test, &(struct scenario){"undisturbed", "undisturbed", .workers = "3"}, &test->expected);
    if (status == STATUS_OK)
        status = find_varying(test, &(struct scenario){"undisturbed, again", "again", .workers = "3"},
                              &test->varying);
    copy_titles(&test->varying, &test->varying_by_size);
    if (status == STATUS_OK)
        status =
            find_varying(test, &(struct scenario){"undisturbed, on 2 workers", "smaller", .workers = "2"},
                         &test->varying_by_size);
    if (status != STATUS_OK)
        return status;

    printf("undisturbed: %" PRId64 " steps on 3 workers\n", test->expected.last_step);
    print_titles("not compared, since it varies from run to run", &test->varying, 0);
    print_titles("compared only in runs that keep 3 workers, since it depends on the number of workers",
                 &test->varying_by_size, test->varying.count);
    if (strings_have(&test->varying, OUTCOME_MODEL)) {
        puts(
            "training must be the same in every run; draw random numbers from troupe_step, and use no clock");
        return STATUS_FAILED;
    }
    if (test->expected.last_step >= MIN_STEPS)
        return STATUS_OK;
    printf("the job must take at least %d steps; give the callback options with which it stops later\n",
           MIN_STEPS);
    return STATUS_INVALID;
}

static enum status run_disturbed(struct test *test, const struct scenario *scenario)
{
    struct outcome found = {0};
    struct strings titles = {0}, lines = {0};
    copy_titles(scenario->keeps_its_workers ? &test->varying : &test->varying_by_size, &titles);
    enum status status = run(test, scenario, &found);
    if (status == STATUS_OK) {
        int64_t resumed = scenario->resumed_step > 0 ? scenario->resumed_step : -1;
        outcomes_compare((struct comparison){&test->expected, &found, resumed}, &titles, &lines);
        printf("%s: %s (", scenario->title, lines.count > 0 ? "DIFFERS" : "the same");
        if (resumed >= 0)
            printf("from step %" PRId64 ", on %s workers)\n", resumed, text_string(&found.sizes));
        else if (scenario->is_unpartitioned)
            puts("every worker has all the tensor state)");
        else
            printf("%zu killed; groups of %s)\n", found.lost_workers, text_string(&found.sizes));
    }

    for (size_t i = 0; i < lines.count && i < MAX_SHOWN; i++)
        printf("    %s\n", lines.items[i]);
    test->has_differed |= lines.count > 0;
    strings_free(&lines);
    strings_free(&titles);
    outcome_free(&found);
    return status;
}

static void print_advice(const struct plugin *plugin)
{
    const struct bound_hook *hooks = plugin->table.hooks;
    puts("\nA worker that joins or resumes has only what on_save_checkpoint saved, "
         "and on_load_checkpoint put back.");
    if (!hooks[TROUPE_ID_on_save_checkpoint].function)
        puts("This callback has no on_save_checkpoint, so whatever it keeps from hook to hook is lost.");
    else if (!hooks[TROUPE_ID_on_load_checkpoint].function)
        puts("This callback has no on_load_checkpoint, so what it saves is never used.");
    else
        puts(
            "Most often, on_save_checkpoint has left out some state, or that state differs between workers.");
    if (hooks[TROUPE_ID_on_train_epoch_start].function)
        puts(
            "on_train_epoch_start fires again in a job that resumes inside an epoch, so reset nothing there.");
    if (hooks[TROUPE_ID_on_membership_change].function)
        puts("on_membership_change fires more often in these runs, so what it logs or counts differs too.");
}

/* Only how the tensors are cut into parts differs from the undisturbed run. */
static enum status run_unpartitioned(struct test *test)
{
    enum status status =
        run_disturbed(test, &(struct scenario){"unpartitioned", "unpartitioned", "3",
                                               .keeps_its_workers = true, .is_unpartitioned = true});
    if (!test->has_differed)
        return status;
    puts("\nAn element's state must not depend on the part that it is in. A part begins at weights.first,\n"
         "and workers have different numbers of parts.");
    return STATUS_FAILED;
}

static enum status run_scenarios(struct test *test)
{
    enum status status = run_undisturbed(test);
    if (status == STATUS_OK && test->plugin.table.hooks[TROUPE_ID_on_after_optimizer_step].function)
        status = run_unpartitioned(test);
    if (status != STATUS_OK)
        return status;

    int64_t step = test->expected.last_step / 2 + 1; /* inside an epoch, unless the callback stops the job */
    const struct scenario scenarios[] = {
        {"kill", "kill", "3", .kills = 3},
        {"resize", "resize", "{min: 2, max: 3}", .kills = 1},
        {"resume", "resume", "3", .resumed_step = step, .keeps_its_workers = true},
        {"resume on another size", "resume-smaller", "2", .resumed_step = step - 1},
    };
    for (size_t i = 0; status == STATUS_OK && i < COUNT_OF(scenarios); i++)
        status = run_disturbed(test, &scenarios[i]);

    if (test->has_differed)
        print_advice(&test->plugin);
    return status == STATUS_OK && test->has_differed ? STATUS_FAILED : status;
}

/* The whole */

static enum status describe_callback(const char *location, char *const *options, struct text *out,
                                     struct error *err)
{
    text_printf(out, "{plugin: ");
    value_write_string(location, out);
    for (; *options; options++) {
        const char *value = strchr(*options, '=');
        if (!value)
            return error_set(err, STATUS_INVALID,
                             "expected one of the callback's options, as in patience=2, found %s",
                             format_quoted(*options).string);
        text_printf(out, ", %.*s: ", (int)(value - *options), *options);
        if (value[1] == '[')
            text_printf(out, "%s", value + 1);
        else
            value_write_string(value + 1, out);
    }
    text_printf(out, "}");
    return STATUS_OK;
}

static enum status check_settings(const struct strings *settings, struct error *err)
{
    static const char *const own_keys[] = {"workers", "callbacks", "recovery.max_restarts"};
    for (size_t i = 0; i < settings->count; i++)
        for (size_t j = 0; j < COUNT_OF(own_keys); j++)
            if (strncmp(settings->items[i], own_keys[j], strlen(own_keys[j])) == 0)
                return error_set(err, STATUS_INVALID, "--set: the test chooses %s itself", own_keys[j]);
    return STATUS_OK;
}

static enum status prepare_folder(struct test *test, struct error *err)
{
    char *temporary = path_absolute(path_temporary());
    test->folder = path_join(temporary, "troupe-plugin-test-XXXXXX");
    free(temporary);
    if (!mkdtemp(test->folder))
        return error_set_errno(err, STATUS_FAILED, "create a folder in %s (TMPDIR)", path_temporary());

    char *job = path_join(test->folder, "job.yaml");
    enum status status = file_create(job, job_text, strlen(job_text), false, err);
    free(job);
    return status == STATUS_OK ? plugin_write_samples(test->folder, err) : status;
}

enum status plugin_test(const char *location, char *const *options, const struct strings *settings,
                        struct error *err)
{
    struct test test = {.settings = settings};
    exit_on_interrupt();
    setvbuf(stdout, NULL, _IOLBF, 0);
    enum status status = check_settings(settings, err);
    if (status == STATUS_OK)
        status = plugin_load(location, &plugin_kind_callback, &test.plugin, err);
    if (status == STATUS_OK)
        status = describe_callback(location, options, &test.callback, err);
    if (status == STATUS_OK)
        status = prepare_folder(&test, err);

    if (status == STATUS_OK) {
        status = run_scenarios(&test);
        error_format(err, "%s did not pass; its runs are in %s", test.plugin.title.string, test.folder);
    }
    if (status == STATUS_OK) {
        printf("%s passed\n", test.plugin.title.string);
        path_remove(test.folder);
    }

    strings_free(&test.varying_by_size);
    strings_free(&test.varying);
    outcome_free(&test.expected);
    text_free(&test.callback);
    free(test.folder);
    return status;
}

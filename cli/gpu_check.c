#include "cli/gpu_check.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/memory.h"
#include "base/process.h"
#include "base/random.h"
#include "rpc/job/outputs.h"

#include <fcntl.h>
#include <jansson.h>
#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { TIMEOUT_MS = 60000, POLL_MICROSECONDS = 10000, MAX_OUTPUT_BYTES = 1 << 20, TEXT_BYTES = 4096 };

/* Running a job */

static enum status write_job(const char *folder, const char *device, struct gpu_case what, struct error *err)
{
    char text[TEXT_BYTES];
    for (size_t i = 0; i < sizeof text; i++)
        text[i] = (char)('a' + random_bits(1, i) % 26);

    bool is_on_gpu = strcmp(device, "cuda") == 0;
    char *job = string_format(
        "{device: %s, workers: %zu, backend: %s, recovery: {max_restarts: 0}, data: {train: {text: text.txt}},\n"
        " model: {plugin: gpt2, layers: 1, heads: 2, width: 32, context: 16, vocab: 256},\n"
        " optimizer: {name: adamw, lr: 0.01},\n"
        " trainer: {max_steps: 3, batch_size: 8, precision: %s%s}}\n",
        device, is_on_gpu ? what.workers : 1, is_on_gpu ? "nccl" : "auto", what.reference->precision,
        is_on_gpu && what.is_fused ? ", fused_kernels: true" : "");
    char *text_path = path_join(folder, "text.txt"), *job_path = path_join(folder, "job.yaml");
    enum status status = file_create(text_path, text, sizeof text, false, err);
    if (status == STATUS_OK)
        status = file_create(job_path, job, strlen(job), false, err);
    free(job_path);
    free(text_path);
    free(job);
    return status;
}

/* The job's scheduler and node end with the command, and stop its workers. */
static enum status await_exit(pid_t child, int *wait_status, struct error *err)
{
    for (int64_t began = clock_milliseconds(); clock_milliseconds() - began < TIMEOUT_MS;) {
        if (waitpid(child, wait_status, WNOHANG) == child)
            return STATUS_OK;
        usleep(POLL_MICROSECONDS);
    }

    kill(child, SIGKILL);
    waitpid(child, wait_status, 0);
    return error_set(err, STATUS_FAILED, "three tiny steps did not end in %d s", TIMEOUT_MS / 1000);
}

static void take_line(const char *line, struct error *err)
{
    error_format(err, "%.*s", (int)strcspn(line, "\n"), line);
}

/* A command that fails ends with its error. Of one that succeeds, `err` gets the first warning. */
static enum status read_log(const char *path, int wait_status, struct error *err)
{
    static const char prefix[] = "troupe: ";
    struct text log = {0};
    text_printf(&log, "%s\n", format_wait_status(wait_status).string); /* in case it said nothing */
    file_read(path, MAX_OUTPUT_BYTES, &log, err);

    const char *warning = strstr(log.data, "warning: "), *last = memrchr(log.data, '\n', log.length - 1);
    last = last ? last + 1 : log.data;
    if (strncmp(last, prefix, strlen(prefix)) == 0)
        last += strlen(prefix);
    take_line(wait_status != 0 ? last : warning ? warning : "", err);
    text_free(&log);

    bool is_refused = WIFEXITED(wait_status) && WEXITSTATUS(wait_status) == 2;
    return wait_status == 0 ? STATUS_OK : is_refused ? STATUS_INVALID : STATUS_FAILED;
}

static enum status run_job(const char *folder, struct error *err)
{
    char *program = path_of_program(), *log_path = path_join(folder, "log");
    int log = open(log_path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600), wait_status = 0;
    struct launch launch = {(const char *const[]){program, "run", "job.yaml", "--out", "out", NULL},
                            (const char *const[]){"SLURM_JOB_ID", NULL}, /* each node checks itself */
                            folder,
                            log,
                            log,
                            .orphan_signal = SIGKILL};
    pid_t child;
    enum status status = log < 0 ? error_set_errno(err, STATUS_FAILED, "create %s", log_path)
                                 : process_launch(&launch, &child, err);
    if (status == STATUS_OK)
        status = await_exit(child, &wait_status, err);
    if (status == STATUS_OK)
        status = read_log(log_path, wait_status, err);

    if (log >= 0)
        close(log);
    free(log_path);
    free(program);
    return status;
}

static enum status read_last_step(const char *folder, struct last_step *out, struct error *err)
{
    struct text events = {0};
    char *path = path_join(folder, "out/" OUTPUT_EVENTS);
    enum status status = file_read(path, MAX_OUTPUT_BYTES, &events, err);
    for (char *rest = events.data, *line; status == STATUS_OK && (line = strsep(&rest, "\n"));) {
        json_t *event = json_loads(line, 0, NULL);
        if (json_object_get(event, "grad_norm"))
            json_unpack(event, "{s:F, s:F}", "loss", &out->loss, "grad_norm", &out->grad_norm);
        json_decref(event);
    }
    text_free(&events);
    free(path);
    return status;
}

static enum status train(const char *device, struct gpu_case what, struct last_step *out, struct error *err)
{
    *out = (struct last_step){NAN, NAN};
    char *folder = path_join(path_temporary(), "troupe-doctor-XXXXXX");
    if (!mkdtemp(folder)) {
        free(folder);
        return error_set_errno(err, STATUS_FAILED, "create a folder in %s", path_temporary());
    }

    enum status status = write_job(folder, device, what, err);
    if (status == STATUS_OK)
        status = run_job(folder, err);
    if (status == STATUS_OK)
        status = read_last_step(folder, out, err);
    path_remove(folder);
    free(folder);
    return status;
}

/* Comparing */

static bool is_close(double found, double expected, double tolerance)
{
    return fabs(found - expected) <= tolerance * fabs(expected);
}

/* In 16 bits a GPU rounds the factors of every product, and the CPU only the weights. */
enum status gpu_check(struct gpu_case what, struct error *err)
{
    struct cpu_reference *reference = what.reference;
    enum status status = reference->is_trained ? STATUS_OK : train("cpu", what, &reference->last_step, err);
    reference->is_trained = status == STATUS_OK;

    struct last_step on_gpu, on_cpu = reference->last_step;
    if (status == STATUS_OK)
        status = train("cuda", what, &on_gpu, err);
    if (status != STATUS_OK)
        return status;

    double tolerance = strcmp(reference->precision, "fp32") == 0 ? 1e-4 : 2e-3;
    if (is_close(on_gpu.loss, on_cpu.loss, tolerance) &&
        is_close(on_gpu.grad_norm, on_cpu.grad_norm, 10 * tolerance))
        return STATUS_OK;
    return error_set(err, STATUS_FAILED,
                     "the loss is %g and the gradient's norm %g, but %g and %g on the CPU", on_gpu.loss,
                     on_gpu.grad_norm, on_cpu.loss, on_cpu.grad_norm);
}

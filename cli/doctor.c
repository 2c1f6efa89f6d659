/* `troupe doctor`: what this build and machine offer.  */
#include "base/version.h"
#include "cli/command.h"
#include "cli/gpu_check.h"
#include "plugins/loader/plugin.h"
#include "worker/collective/collective.h"
#include "worker/collective/shm/segment.h"
#include "worker/device/cpu/cpu.h"
#include "worker/device/gpu.h"

#include <stdio.h>
#include <string.h>

static bool report(const char *kind, const char *name, enum status status, const char *good,
                   const struct error *err)
{
    printf("%-10s %-9s %s%s\n", kind, name,
           status == STATUS_OK ? "" : "NOT WORKING: ", status == STATUS_OK ? good : err->message);
    return status == STATUS_OK;
}

static bool check_cpu(void)
{
    struct error err;
    struct text description = {0};
    enum status status = cpu_describe(&description, &err);
    bool good = report("device", "cpu", status, text_string(&description), &err);
    text_free(&description);
    return good;
}

/* Having no GPU is not a failure. */
static void list_gpus(struct gpus *gpus)
{
    struct error err;
    bool has_gpus = gpus_discover(gpus, &err) == STATUS_OK;
    gpus->count = has_gpus ? gpus->count : 0;
    for (size_t i = 0; i < gpus->count; i++)
        printf("%-10s cuda:%-4s %s, %s\n", "device", gpus->items[i].entry, gpus->items[i].name,
               format_bytes(gpus->items[i].memory).string);
    if (!has_gpus)
        printf("%-10s %-9s not available: %s\n", "device", "cuda", err.message);
    report("backend", "nccl", STATUS_OK, has_gpus ? "available" : "not available: it needs a GPU", &err);
}

/* Fused kernels are optional, and so is the library that they need. */
static bool check_training(const char *name, struct gpu_case what, const char *good)
{
    struct error err;
    fflush(stdout);
    enum status status = gpu_check(what, &err);
    if (status == STATUS_INVALID && what.is_fused)
        printf("%-10s %-9s not available: %s\n", "training", name, err.message);
    else if (status == STATUS_OK && *err.message)
        printf("%-10s %-9s %s, with a %s\n", "training", name, good, err.message);
    else
        return report("training", name, status, good, &err);
    return true;
}

static bool check_gpus(const struct gpus *gpus)
{
    static const char on_one[] = "on the first GPU, gives the CPU's result";
    struct cpu_reference fp32 = {.precision = "fp32"}, bf16 = {.precision = "bf16"};
    bool good = check_training("fp32", (struct gpu_case){&fp32, .workers = 1}, on_one);
    good &= check_training("bf16", (struct gpu_case){&bf16, .workers = 1}, on_one);
    good &= check_training("fused", (struct gpu_case){&bf16, .workers = 1, .is_fused = true}, on_one);

    if (gpus->count > 1 && strncmp(gpus->items[0].entry, "MIG-", 4) != 0)
        good &= check_training("nccl", (struct gpu_case){&fp32, .workers = gpus->count},
                               "on all the GPUs together, gives the CPU's result");
    return good;
}

static bool check_backend(const struct backend *backend)
{
    struct error err;
    struct text address = {0};
    struct collective *group = NULL;
    struct group_config first_of_two = {.world_size = 2,
                                        .node_threads = 2,
                                        .host = "127.0.0.1",
                                        .device = &(struct device){.ops = &cpu_device}};
    enum status status = collective_listen(backend, &first_of_two, &group, &address, &err);
    collective_destroy(group);
    text_free(&address);
    return report("backend", backend_name(backend), status, "available", &err);
}

static bool check_shared_memory(void)
{
    struct error err;
    struct segment made = {0}, opened = {0};
    struct segment_name name;
    enum status status = segment_create(1, &made, &name, &err);
    if (status == STATUS_OK)
        status = segment_open(&name, &opened, &err);
    segment_close(&opened);
    segment_close(&made);
    return report("shared", "memory", status,
                  "available, through memfd; the size of /dev/shm does not matter", &err);
}

static bool check_plugins(const struct plugin_kind *kind)
{
    struct error err = {"none found in ../lib/troupe, from the program's folder"};
    struct text names = {0};
    plugin_list_stock(kind, &names);
    bool good =
        report("stock", kind->name, names.length ? STATUS_OK : STATUS_FAILED, text_string(&names), &err);
    text_free(&names);
    return good;
}

static enum status doctor(const struct arguments *arguments, struct error *err)
{
    printf("troupe %s, plugin ABI %d.%d\n", TROUPE_VERSION, TROUPE_ABI_MAJOR, TROUPE_ABI_MINOR);

    struct gpus gpus;
    bool good = check_cpu();
    list_gpus(&gpus);
    for (const struct backend *const *backend = backends; *backend; backend++)
        good &= check_backend(*backend);
    good &= check_shared_memory();
    good &= check_plugins(&plugin_kind_model);
    good &= check_plugins(&plugin_kind_callback);
    if (gpus.count > 0 && !arguments->values[FLAG_LIST])
        good &= check_gpus(&gpus);
    return good ? STATUS_OK : error_set(err, STATUS_FAILED, "something above is not working");
}

const struct command command_doctor = {
    .name = "doctor",
    .usage = "[--list]",
    .summary = "shows the devices, back ends, CPU kernels and plugins that work here",
    .details =
        "Tries this build's devices, back ends and shared memory on this machine, and lists the CPU kernels\n"
        "in use and the stock plugins. If there are GPUs, it trains a tiny model on the first, and over NCCL on\n"
        "all of them, and compares the results with the CPU's. Exits with 1 if anything does not work.",
    .flags = TAKES(LIST),
    .run = doctor,
};

#include "worker/node/environment.h"

#include "base/file.h"
#include "base/folder.h"
#include "base/memory.h"
#include "base/network.h"
#include "base/plugin_search.h"
#include "rpc/client/attach.h"
#include "rpc/job/env.h"
#include "rpc/job/outputs.h"

#include <stdio.h>
#include <stdlib.h>

/* A worker sees its job's GPUs and no others. A command of `troupe run` that asks for none keeps the agent's
 * own CUDA_VISIBLE_DEVICES. */
static void export_gpus(const struct agent_settings *node, const SpawnOrder *order, struct strings *env)
{
    if (order->n_command > 0 && !order->gpus && node->is_private)
        return;

    struct strings entries = {0}; /* CUDA refuses repeats, which a shared GPU would make */
    for (size_t i = 0; i < node->gpus.count; i++)
        if (order->gpus >> i & 1 && !strings_have(&entries, node->gpus.items[i].entry))
            strings_add(&entries, string_copy(node->gpus.items[i].entry));

    struct text visible = {0};
    text_printf(&visible, "CUDA_VISIBLE_DEVICES=");
    for (size_t i = 0; i < entries.count; i++)
        text_printf(&visible, "%s%s", i > 0 ? "," : "", entries.items[i]);
    strings_add(env, visible.data);
    strings_free(&entries);

    /* NCCL refuses two ranks on one GPU, unless it takes them for two hosts. */
    if (node->gpus.are_shared || order->shares_gpu)
        strings_add(env, string_format("NCCL_HOSTID=troupe-%u-%u", order->actor->job, order->actor->worker));
}

/* Left to themselves, PyTorch's Gloo listens wherever the host's name leads, which is often loopback, and
 * NCCL on the first interface that it likes. To NCCL, a name without "=" is only a prefix. */
static void export_interface(const struct agent_settings *node, const SpawnOrder *order, struct strings *env)
{
    char *interface = host_interface(node->host);
    if (interface && order->n_command > 0 && !getenv("GLOO_SOCKET_IFNAME"))
        strings_add(env, string_format("GLOO_SOCKET_IFNAME=%s", interface));
    if (interface && !getenv("NCCL_SOCKET_IFNAME"))
        strings_add(env, string_format("NCCL_SOCKET_IFNAME==%s", interface));
    free(interface);
}

static void export_for_command(const SpawnOrder *order, struct strings *env)
{
    strings_add(env, string_format("MASTER_PORT=%u", order->port));
    strings_add(env, string_copy("PYTHONUNBUFFERED=1"));
    if (!getenv("OMP_NUM_THREADS"))
        strings_add(env, string_format("OMP_NUM_THREADS=%lld", (long long)order->cpus));
    if (!getenv("PYTHONHASHSEED")) /* or each rank would number a set of words in an order of its own */
        strings_add(env, string_copy("PYTHONHASHSEED=0"));
}

static struct contact contact_of_job(const struct agent_settings *node, const SpawnOrder *order)
{
    struct contact contact = node->contact;
    snprintf(contact.token, sizeof contact.token, "%s", order->token);
    return contact;
}

static void export_ticket(const struct agent_settings *node, const SpawnOrder *order, struct strings *env)
{
    struct attachment attachment = {contact_of_job(node, order), order->actor->job, order->actor->worker,
                                    order->own_gpu, order->heartbeat_ms};
    char *ticket = ticket_write(&attachment);
    strings_add(env, string_format(ATTACH_VARIABLE "=%s", ticket));
    free(ticket);
}

/* They come before any that the job's `env` or the node's own variable leads to. */
static enum status export_plugins(const char *folder, struct strings *env, struct error *err)
{
    if (!folder || !folder_holds(folder, PLUGIN_UPLOADS))
        return STATUS_OK;

    char *entry = string_format(PLUGIN_PATH_VARIABLE "=%s/" PLUGIN_UPLOADS ":$" PLUGIN_PATH_VARIABLE, folder);
    enum status status = env_expand(&entry, 1, env, err);
    free(entry);
    return status;
}

enum status environment_describe(const struct agent_settings *node, const SpawnOrder *order,
                                 const char *folder, const char *scratch, struct strings *out,
                                 struct error *err)
{
    const char *own_folder = getenv("PWD");
    if (folder &&
        !(own_folder && paths_are_same_file(own_folder, folder))) /* a shell's may go through a link */
        strings_add(out, string_format("PWD=%s", folder));
    if (!node->is_private)
        strings_add(out, string_copy("OLDPWD"));
    if (!node->is_private && (order->n_command > 0 || order->owner))
        strings_add(out, string_copy("TROUPE_CLUSTER"));

    export_interface(node, order, out);
    if (order->n_command > 0)
        export_for_command(order, out);
    if (scratch)
        strings_add(out, string_format(OUTPUT_SCRATCH_VARIABLE "=%s", scratch));
    for (size_t i = 0; i < order->n_env; i++)
        strings_add(out, string_copy(order->env[i]));
    for (size_t i = 0; i < order->n_passed_env; i++)
        strings_add(out, string_copy(order->passed_env[i]));
    for (size_t i = 0; i < order->n_secret_env; i++)
        strings_add(out, string_copy(order->secret_env[i]));
    export_gpus(node, order, out);

    enum status status = env_expand(order->job_env, order->n_job_env, out, err);
    if (status == STATUS_OK && !node->is_private)
        status = export_plugins(folder, out, err);
    if (order->n_command > 0) {
        export_ticket(node, order, out);
    } else {
        struct contact contact = contact_of_job(node, order);
        strings_add(out, contact_export(&contact));
        strings_add(out, string_copy(ATTACH_VARIABLE)); /* the agent may itself be part of a command */
    }
    return status;
}

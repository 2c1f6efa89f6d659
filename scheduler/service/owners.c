#include "scheduler/service/owners.h"

#include "rpc/job/owner_settings.h"
#include "rpc/proto/message.h"
#include "rpc/transport/server.h"
#include "scheduler/driver/decide.h"
#include "scheduler/service/access.h"
#include "scheduler/state/node.h"
#include "scheduler/state/owner.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static enum status find_owner(const struct scheduler *scheduler, const char *name, uint32_t *number,
                              struct error *err)
{
    *number = owner_number(scheduler, name);
    return *number < scheduler->owner_count
               ? STATUS_OK
               : error_set(err, STATUS_FAILED, "there is no owner %s; `troupe owners` lists them",
                           format_quoted(name).string);
}

/* Tokens */

static enum status check_new_token(const struct scheduler *scheduler, const char *name, uint32_t number,
                                   struct error *err)
{
    if (number < scheduler->owner_count && !owner_is_revoked(scheduler, number))
        return error_set(err, STATUS_INVALID, "%s already has a token%s", name,
                         number > 0 ? "; to replace it, revoke it first"
                                    : ", which is the one in cluster.yaml");
    if (number >= MAX_OWNERS)
        return error_set(err, STATUS_INVALID, "the cluster has its limit of %d owners", MAX_OWNERS);
    return owner_check_name(name, err);
}

/* NULL if every node isolates owners. The caller frees it. */
static char *warn_of_shared_nodes(const struct scheduler *scheduler, const char *owner)
{
    for (uint32_t node = 0; node < scheduler->core.node_count; node++)
        if (node_is_listed(scheduler, node) && !scheduler->nodes[node].hello->isolates_owners)
            return string_format("node %s runs all jobs as one Unix user, so there a job of %s's can read "
                                 "other jobs' files, and the administrator's token",
                                 scheduler->nodes[node].hello->name, owner);
    return NULL;
}

static enum status create_token(struct scheduler *scheduler, const void *message, struct stream *stream,
                                struct error *err)
{
    const TokenRequest *request = message;
    uint32_t number = owner_number(scheduler, request->owner);
    struct contact contact;
    enum status status = check_new_token(scheduler, request->owner, number, err);
    if (status == STATUS_OK)
        status = contact_create_token(&contact, err);
    if (status != STATUS_OK)
        return status;

    StoredOwner *owner = number < scheduler->owner_count ? message_copy(scheduler->owners[number])
                                                         : owner_create(request->owner);
    owner->is_administrator = request->is_administrator;
    message_set_string(&owner->token_digest, string_copy(digest_of(contact.token).hex));
    message_set_string(&owner->viewer_digest,
                       string_copy(digest_of(token_of_viewer(contact.token).string).hex));
    if (owner_replace(scheduler, number, owner, err) != STATUS_OK)
        return STATUS_FAILED;

    scheduler_log(scheduler, "%s has made a token for %s", call_owner(scheduler, stream)->name,
                  request->owner);
    TokenReply reply = TOKEN_REPLY__INIT;
    reply.token = contact.token;
    reply.note = request->is_administrator ? NULL : warn_of_shared_nodes(scheduler, request->owner);
    stream_send(stream, &reply);
    free(reply.note);
    return STATUS_OK;
}

/* An actor answers whoever has found it, so it cannot stay. Returns how many other jobs go on. */
static size_t cancel_actors(struct scheduler *scheduler, uint32_t owner)
{
    size_t others = 0;
    for (uint32_t id = (uint32_t)scheduler->job_capacity; id-- > scheduler->core.first_job;) {
        const struct job *job = scheduler->jobs[id];
        if (job && job->owner == owner && submission_is_of_actor(job->submission))
            scheduler_decide(scheduler, (struct event){EVENT_JOB_CANCELLED, .job = id,
                                                       .text = "its owner's token was revoked",
                                                       .number = CORE_FAILURE_GRACE_MS});
        else
            others += job && job->owner == owner;
    }
    return others;
}

static enum status revoke_token(struct scheduler *scheduler, const void *message, struct stream *stream,
                                struct error *err)
{
    const char *name = ((const TokenRequest *)message)->owner;
    uint32_t number;
    if (find_owner(scheduler, name, &number, err) != STATUS_OK)
        return STATUS_FAILED;
    if (number == 0 || number == stream_principal(stream).owner)
        return error_set(err, STATUS_INVALID, "%s",
                         number == 0 ? "the cluster's own token cannot be revoked"
                                     : "another administrator must revoke your token");

    StoredOwner *owner = message_copy(scheduler->owners[number]);
    message_set_string(&owner->token_digest, string_copy(""));
    message_set_string(&owner->viewer_digest, string_copy(""));
    if (owner_replace(scheduler, number, owner, err) != STATUS_OK)
        return STATUS_FAILED;

    scheduler_log(scheduler, "%s has revoked the token of %s", call_owner(scheduler, stream)->name, name);
    server_revoke(scheduler->loop, number);
    size_t others = cancel_actors(scheduler, number);
    char *note = string_format("%zu job%s of %s's will go on; `troupe jobs --owner %s` lists them", others,
                               others == 1 ? "" : "s", name, name);
    enum status status = call_confirm(scheduler, stream, others > 0 ? note : "", err);
    free(note);
    return status;
}

/* Settings */

/* Those numbered from `first` up to `end`. */
static void send_owners(struct scheduler *scheduler, uint32_t first, uint32_t end, struct stream *stream)
{
    int64_t(*counts)[JOB_RUNNING + 1] = memory_new(scheduler->owner_count, sizeof *counts);
    for (size_t id = scheduler->core.first_job; id < scheduler->job_capacity; id++)
        if (scheduler->jobs[id])
            counts[scheduler->jobs[id]->owner][scheduler->jobs[id]->live_state]++;

    for (uint32_t number = first; number < end; number++) {
        const StoredOwner *owner = scheduler->owners[number];
        const struct core_owner *account = core_owner(&scheduler->core, number);
        OwnerInfo info = OWNER_INFO__INIT;
        info.name = owner->name;
        info.token = owner_is_revoked(scheduler, number) ? "revoked"
                     : owner->is_administrator           ? "administrator"
                                                         : "owner";
        info.running = counts[number][JOB_RUNNING];
        info.queued = counts[number][JOB_QUEUED];
        info.cpus = (int64_t)ceil(account->held.cpus);
        info.gpus = (double)account->held.gpu_shares / CORE_WHOLE_GPU;
        info.recent_share = core_recent_share(account);
        info.settings = owner->settings;
        stream_send(stream, &info);
    }
    free(counts);
}

static enum status list_owners(struct scheduler *scheduler, const void *request, struct stream *stream,
                               struct error *err)
{
    (void)request, (void)err;
    uint32_t own = stream_principal(stream).owner;
    if (call_sees_all(scheduler, stream))
        send_owners(scheduler, 0, (uint32_t)scheduler->owner_count, stream);
    else
        send_owners(scheduler, own, own + 1, stream);
    return STATUS_OK;
}

static enum status change_owner(struct scheduler *scheduler, const void *message, struct stream *stream,
                                struct error *err)
{
    const OwnerChange *change = message;
    uint32_t number;
    enum status status = find_owner(scheduler, change->owner, &number, err);
    if (status != STATUS_OK)
        return status;

    StoredOwner *owner = message_copy(scheduler->owners[number]);
    for (size_t i = 0; status == STATUS_OK && i < change->n_settings; i++)
        status = owner_settings_change(owner->settings, change->settings[i], err);
    if (status == STATUS_OK && number == 0 && *owner->settings->unix_user)
        status = error_set(err, STATUS_INVALID,
                           "unix_user: the jobs of the cluster's own token run as the agent does");
    if (status != STATUS_OK) {
        message_free(owner);
        return status;
    }
    if (owner_replace(scheduler, number, owner, err) != STATUS_OK)
        return STATUS_FAILED;

    scheduler_decide(scheduler,
                     (struct event){EVENT_OWNER_LIMITED, .owner = number,
                                    .limits = owner_limits_of(scheduler->owners[number]->settings)});
    send_owners(scheduler, number, number + 1, stream);
    return STATUS_OK;
}

static enum status locate_dashboard(struct scheduler *scheduler, const void *request, struct stream *stream,
                                    struct error *err)
{
    (void)request;
    if (!scheduler->dashboard)
        return error_set(err, STATUS_FAILED, "the scheduler was started without --dashboard");

    Receipt receipt = RECEIPT__INIT;
    receipt.note = (char *)scheduler->dashboard;
    stream_send(stream, &receipt);
    return STATUS_OK;
}

const struct unary unary_create_token = {create_token}, unary_revoke_token = {revoke_token},
                   unary_owners = {list_owners}, unary_change_owner = {change_owner},
                   unary_dashboard = {locate_dashboard};

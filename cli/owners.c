/* `troupe token`, `owners`, `owner` and `dashboard`. */
#include "base/file.h"
#include "base/memory.h"
#include "cli/remote.h"
#include "cli/table.h"
#include "rpc/client/cluster_file.h"
#include "rpc/job/owner_settings.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A token that is in no file is of use to nobody, and would keep its name taken. */
static enum status save_token(struct remote *remote, const TokenRequest *request, const TokenReply *reply,
                              const char *file, struct error *err)
{
    struct contact contact = remote->client.contact;
    snprintf(contact.token, sizeof contact.token, "%s", reply->token);
    enum status status = cluster_file_write(file, &contact, err);
    if (status != STATUS_OK) {
        remote_request(remote, "RevokeToken", request, &(struct error){0});
        return status;
    }

    if (*reply->note)
        fprintf(stderr, "warning: %s\n", reply->note);
    printf("%s has the token of %s, who uses it as TROUPE_CLUSTER\n", file, request->owner);
    return STATUS_OK;
}

static enum status create_token(struct remote *remote, TokenRequest *request, struct error *err)
{
    const char *const *values = remote->arguments->values;
    enum status status = owner_check_name(request->owner, err);
    if (status != STATUS_OK)
        return status;

    struct replies replies = {0};
    char *file = values[FLAG_TOKEN_FILE] ? string_copy(values[FLAG_TOKEN_FILE])
                                         : string_format("%s.yaml", request->owner);
    request->is_administrator = values[FLAG_ADMIN] != NULL;
    status = path_exists(file)
                 ? error_set(err, STATUS_INVALID, "%s exists; remove it, or choose another --out", file)
                 : client_ask(&remote->client, "CreateToken", request, 1, &replies, err);
    if (status == STATUS_OK)
        status = save_token(remote, request, replies.items[0], file, err);
    replies_free(&replies);
    free(file);
    return status;
}

static enum status manage_token(struct remote *remote, struct error *err)
{
    char *const *operands = remote->arguments->operands;
    TokenRequest request = TOKEN_REQUEST__INIT;
    request.owner = operands[1];
    if (strcmp(operands[0], "create") == 0)
        return create_token(remote, &request, err);
    if (strcmp(operands[0], "revoke") == 0)
        return remote_request(remote, "RevokeToken", &request, err);
    return error_set(err, STATUS_INVALID, "usage: troupe token %s", command_token.usage);
}

static void print_owners(const struct replies *owners)
{
    struct table table =
        table_with_header("NAME\tTOKEN\tRUNNING\tQUEUED\tCPUS\tGPUS\tRECENT SHARE\tSETTINGS");
    for (size_t i = 0; i < owners->count; i++) {
        const OwnerInfo *owner = owners->items[i];
        struct text settings = {0};
        owner_settings_write(owner->settings, &settings);
        table_add(&table, "%s", owner->name);
        table_add(&table, "%s", owner->token);
        table_add(&table, "%" PRId64, owner->running);
        table_add(&table, "%" PRId64, owner->queued);
        table_add(&table, "%" PRId64, owner->cpus);
        table_add(&table, "%g", owner->gpus);
        table_add(&table, "%.1f%%", 100 * owner->recent_share);
        table_add(&table, "%s", text_string(&settings));
        text_free(&settings);
    }
    table_print(&table);
}

static enum status show_owners(struct remote *remote, const char *method, const void *request,
                               struct error *err)
{
    struct replies owners;
    enum status status = client_ask(&remote->client, method, request, 1, &owners, err);
    if (status == STATUS_OK && remote->arguments->values[FLAG_JSON])
        print_json_list(owners.items, owners.count);
    else if (status == STATUS_OK)
        print_owners(&owners);
    replies_free(&owners);
    return status;
}

static enum status list_owners(struct remote *remote, struct error *err)
{
    return show_owners(remote, "Owners", &(OwnerQuery)OWNER_QUERY__INIT, err);
}

static enum status change_owner(struct remote *remote, struct error *err)
{
    OwnerChange change = OWNER_CHANGE__INIT;
    change.owner = remote->arguments->operands[0];
    change.settings = remote->arguments->operands + 1;
    while (change.settings[change.n_settings])
        change.n_settings++;
    return show_owners(remote, "ChangeOwner", &change, err);
}

static enum status print_link(struct remote *remote, struct error *err)
{
    struct replies replies;
    enum status status =
        client_ask(&remote->client, "Dashboard", &(OwnerQuery)OWNER_QUERY__INIT, 1, &replies, err);
    if (status == STATUS_OK)
        printf("%s/?token=%s\n", ((Receipt *)replies.items[0])->note,
               token_of_viewer(remote->client.contact.token).string);
    replies_free(&replies);
    return status;
}

const struct command command_token = {
    .name = "token",
    .usage = "create NAME [--out FILE] [--admin]\n"
             "       troupe token revoke NAME",
    .summary = "gives someone a token of their own, or revokes it",
    .details =
        "For administrators. `create` writes a cluster file with which NAME submits jobs, and reaches only their own.\n"
        "`revoke` shuts that token out at once, and cancels its owner's actors. Their other jobs go on, and a new\n"
        "token of the same name reaches them.",
    .flags = TAKES(TOKEN_FILE) | TAKES(ADMIN) | TAKES(CLUSTER),
    .operand_count = 2,
    .act = manage_token,
};

const struct command command_owners = {
    .name = "owners",
    .usage = "[--json]",
    .summary = "lists the owners of jobs, with their limits and what they hold",
    .details =
        "Lists each owner's token, jobs, share of the cluster and settings. Only an administrator sees others.",
    .flags = TAKES(JSON) | TAKES(CLUSTER),
    .act = list_owners,
};

const struct command command_owner = {
    .name = "owner",
    .usage = "NAME KEY=VALUE...",
    .summary = "sets an owner's limits",
    .details =
        "For administrators. `gpus` and `cpus` limit what the owner's jobs hold together. `time_limit` and `priority`\n"
        "are the most that one job may have. The fair share is in proportion to `weight`. `unix_user` is the account\n"
        "that runs the jobs, and `checkpoint_root` a folder for their checkpoint.dir. The value none undoes any.",
    .flags = TAKES(JSON) | TAKES(CLUSTER),
    .operand_count = 1,
    .takes_more_operands = true,
    .act = change_owner,
};

const struct command command_dashboard_link = {
    .name = "dashboard",
    .usage = "",
    .summary = "prints your link to the cluster's dashboard",
    .details = "Prints a link that shows what your token may see, and can change nothing.",
    .flags = TAKES(CLUSTER),
    .act = print_link,
};

#include "scheduler/service/routes.h"

#include "scheduler/service/actors.h"
#include "scheduler/service/attachments.h"
#include "scheduler/service/checkpoint_returns.h"
#include "scheduler/service/controls.h"
#include "scheduler/service/downloads.h"
#include "scheduler/service/leases.h"
#include "scheduler/service/listings.h"
#include "scheduler/service/nodes.h"
#include "scheduler/service/owners.h"
#include "scheduler/service/python_actors.h"
#include "scheduler/service/reruns.h"
#include "scheduler/service/retention.h"
#include "scheduler/service/returns.h"
#include "scheduler/service/submissions.h"
#include "scheduler/service/subscriptions.h"
#include "scheduler/service/uploads.h"
#include "scheduler/state/token.h"

enum { ADMINISTRATORS = 0 }; /* who may call any */

/* A handler that others may call keeps them to their own jobs, with access.h. */
const struct route scheduler_routes[] = {
    {"Status", accept_unary, &unary_status, ROLE_OWNER | ROLE_VIEWER},
    {"Jobs", accept_unary, &unary_jobs, ROLE_OWNER | ROLE_VIEWER},
    {"Nodes", accept_unary, &unary_nodes, ROLE_OWNER | ROLE_VIEWER},
    {"Owners", accept_unary, &unary_owners, ROLE_OWNER | ROLE_VIEWER},

    {"Dashboard", accept_unary, &unary_dashboard, ROLE_OWNER},
    {"Submit", accept_submit, NULL, ROLE_OWNER},
    {"Upload", accept_upload, NULL, ROLE_OWNER},
    {"Original", accept_unary, &unary_original, ROLE_OWNER},
    {"Watch", accept_watch, NULL, ROLE_OWNER},
    {"Locate", accept_locate, NULL, ROLE_OWNER},
    {"Room", accept_unary, &unary_room, ROLE_OWNER},
    {"HoldCpus", accept_unary, &unary_hold_cpus, ROLE_OWNER},
    {"Start", accept_unary, &unary_start, ROLE_OWNER},
    {"Lease", accept_lease, NULL, ROLE_OWNER},
    {"Cancel", accept_unary, &unary_cancel, ROLE_OWNER},
    {"Scale", accept_unary, &unary_scale, ROLE_OWNER},
    {"MarkFetched", accept_unary, &unary_mark_fetched, ROLE_OWNER},
    {"Remove", accept_unary, &unary_remove, ROLE_OWNER},

    {"List", accept_unary, &unary_list, ROLE_OWNER | ROLE_WORKER},
    {"Fetch", accept_fetch, NULL, ROLE_OWNER | ROLE_WORKER},
    {"Attach", accept_unary, &unary_attach, ROLE_WORKER},
    {"Actor", accept_actor, NULL, ROLE_WORKER},

    {"Node", accept_node, NULL, ADMINISTRATORS},
    {"ReturnFiles", accept_return, NULL, ADMINISTRATORS},
    {"ReturnCheckpoint", accept_returned_checkpoint, NULL, ADMINISTRATORS},
    {"Drain", accept_unary, &unary_drain, ADMINISTRATORS},
    {"Clear", accept_unary, &unary_clear, ADMINISTRATORS},
    {"RemoveNode", accept_unary, &unary_remove_node, ADMINISTRATORS},
    {"CreateToken", accept_unary, &unary_create_token, ADMINISTRATORS},
    {"RevokeToken", accept_unary, &unary_revoke_token, ADMINISTRATORS},
    {"ChangeOwner", accept_unary, &unary_change_owner, ADMINISTRATORS},
    {0},
};

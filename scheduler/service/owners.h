/* CreateToken, RevokeToken, Owners, ChangeOwner and Dashboard: who may use the cluster, and how much. */
#pragma once

#include "scheduler/service/request.h"

extern const struct unary unary_create_token, unary_revoke_token, unary_owners, unary_change_owner,
    unary_dashboard;

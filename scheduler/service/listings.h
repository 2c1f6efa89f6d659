/* Status, Jobs and Nodes: the calls with which a user sees the cluster. */
#pragma once

#include "scheduler/service/request.h"

extern const struct unary unary_status, unary_jobs, unary_nodes;

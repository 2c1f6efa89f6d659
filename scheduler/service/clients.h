/* Jobs, Nodes, Cancel, Scale and Drain: the calls with which a user sees and steers the cluster. */
#pragma once

#include "scheduler/service/request.h"

extern const struct unary unary_jobs, unary_nodes, unary_cancel, unary_scale, unary_drain, unary_clear;

/* Cancel, Scale, Drain, Clear and RemoveNode: the calls with which a user steers the cluster. */
#pragma once

#include "scheduler/service/request.h"

extern const struct unary unary_cancel, unary_scale, unary_drain, unary_clear, unary_remove_node;

/* Room, HoldCpus and Start: the calls with which a Python program holds resources only while it can use them.
 */
#pragma once

#include "scheduler/service/request.h"

extern const struct unary unary_room, unary_hold_cpus, unary_start;

/* Room and HoldCpus: the calls with which a Python program sizes its pool of workers for tasks. */
#pragma once

#include "scheduler/service/request.h"

extern const struct unary unary_room, unary_hold_cpus;

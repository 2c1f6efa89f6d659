/* Attach: a command's program becomes a training worker, and with the first one the job becomes training. */
#pragma once

#include "scheduler/service/request.h"

extern const struct unary unary_attach;

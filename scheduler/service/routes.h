/* Every method of the service, with the tokens that open it. */
#pragma once

#include "rpc/transport/server.h"

extern const struct route scheduler_routes[];

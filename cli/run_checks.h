/* What `troupe run` checks beyond the job itself. */
#pragma once

#include "cli/preflight.h"

/* Whether that many machines like this one suit the job. */
enum status run_check_nodes(const struct preflight *checked, size_t nodes, struct error *err);

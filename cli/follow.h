/* What `troupe wait` does. */
#pragma once

#include "cli/remote.h"

/* Waits until all the remote's jobs have ended, and says why any did not succeed. */
enum status await_jobs(struct remote *remote, struct error *err);

/* What an owner's settings allow one job to ask for. How much its jobs hold together is the core's matter. */
#pragma once

#include "base/error.h"
#include "rpc/proto/job.pb-c.h"
#include "rpc/proto/owners.pb-c.h"

/* A job with no time limit gets its owner's. */
enum status owner_admit(const StoredOwner *owner, JobSpec *spec, struct error *err);

/* Part of that, which a program's keywords must pass too. */
enum status owner_check_keys(const StoredOwner *owner, const JobSpec *spec, struct error *err);

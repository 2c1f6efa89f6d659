/* A fixed team of threads that all run one task. The caller is member 0. */
#pragma once

#include "base/error.h"

#include <stddef.h>
#include <stdint.h>

struct team;

typedef void team_task(void *context, size_t member, size_t members);

/* Members inherit the caller's floating-point mode. On success the caller owns *out. */
enum status team_create(size_t size, int64_t spin_nanoseconds, struct team **out, struct error *err);

/* Accepts NULL. */
void team_destroy(struct team *team);

/* Returns when all are done. Less than two `grain`s of work stay with the caller, since waking the
 * others would cost more. */
void team_run(struct team *team, size_t work, size_t grain, team_task *task, void *context);

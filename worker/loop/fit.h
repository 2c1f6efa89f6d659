/* The built-in training loop. Training thread only. */
#pragma once

#include "worker/loop/fit_loop.h"

/* Joins the job, and trains from where it stands to its end, through any regroups and rollbacks. */
enum status fit(struct fit_loop *loop, struct error *err);

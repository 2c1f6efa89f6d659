/* The back end over TCP, as hierarchy.c uses it. */
#pragma once

#include "worker/collective/backend.h"

struct gloo;

/* As gloo_backend's `listen`, but only the leaders make collectives. Each does so for the ranks up to the
 * next. It takes the array, which has the world size after its `count` items. */
enum status gloo_listen_with_leaders(const struct group_config *config, int *leaders, size_t count,
                                     struct gloo **out, struct text *address, struct error *err);

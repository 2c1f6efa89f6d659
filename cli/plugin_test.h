/* `troupe plugin test`: runs a callback on a tiny job in exact mode, where no failure may change a bit. */
#pragma once

#include "cli/command.h"

/* `options` are the callback's NAME=VALUE, NULL last, and `settings` are the job's. STATUS_FAILED means that
 * a run failed or differed, which has been printed. */
enum status plugin_test(const char *location, char *const *options, const struct strings *settings,
                        struct error *err);

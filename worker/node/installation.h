/* The agent's view of a command that has requirements. Its process begins as the installer, and becomes the
 * command. The installer first reports on a pipe, which it then closes. The report is a line with its
 * outcome, and the rest:
 *
 *     installed   the pins
 *     unmet       why the requirements cannot be met
 *     failed      what is wrong with this node
 *
 * The worker has not started until then, so no timeout of the scheduler's counts against it. */
#pragma once

#include "base/string_list.h"
#include "base/text.h"
#include "rpc/proto/scheduler.pb-c.h"
#include "rpc/transport/loop.h"

struct installation {
    int fd; /* non-blocking; -1 if there is none, or once it has ended */
    struct watch *watch;
    struct text report;
    bool is_pending; /* the process has not become the command */
};

/* Appends the words that go before the order's command, and what the installer needs in its environment.
 * `home` is that of the job's user, or NULL if it runs as the agent does. */
void installation_describe(const SpawnOrder *order, const char *home, struct strings *words,
                           struct strings *env);

/* Reads what there is. Returns the pins, borrowed, in the one call that finds that it has succeeded. */
char *installation_read(struct installation *installation);

/* For a process that has failed while it was pending. */
void installation_explain(const struct installation *installation, const char *node, ActorEnd *end);

void installation_close(struct installation *installation);

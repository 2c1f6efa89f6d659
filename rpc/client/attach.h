/* How a command's program becomes a training worker of its job. Each rank finds a ticket in its environment,
 * and attaches with it. It then opens an actor, whose calls are those of rpc/proto/executor.proto. */
#pragma once

#include "base/string_list.h"
#include "rpc/transport/contact.h"

#define ATTACH_VARIABLE "TROUPE_WORKER"

/* How a program exits once it has been told to stop, and after it has replied STATUS_REJOIN. */
enum { ATTACH_EXIT_STOPPED = 143, ATTACH_EXIT_REJOIN = 75 };

struct attachment {
    struct contact contact; /* with the job's own token */
    uint32_t job, worker;
    int gpu; /* index in CUDA_VISIBLE_DEVICES, or -1 if the job was given none */
    int64_t heartbeat_ms;
};

/* One line, which the caller frees. */
char *ticket_write(const struct attachment *attachment);
enum status ticket_read(const char *ticket, struct attachment *out, struct error *err);

/* `keys` is a job file's text, with the program's keywords. `accepted` lists the dotted training keys that
 * the program can act on. STATUS_INVALID is a refusal, which also ends the job. STATUS_INTERRUPTED means that
 * the worker is being stopped. It has an event loop of its own, and waits for a scheduler that is restarting.
 */
enum status client_attach(const char *ticket, const char *keys, const struct strings *accepted,
                          struct attachment *out, struct error *err);

/* For a program that is about to exit with an error, and has not attached. It may then be run again on
 * another node, as it would be after attaching. A scheduler that is away is not waited for. */
void client_report_failure(const char *ticket, const char *failure);

/* An error is a status and one message. It gains context on its way up and is printed once. */
#pragma once

/* The values travel between processes: add at the end. */
enum status {
    STATUS_OK,
    STATUS_INVALID,     /* the user's input is wrong: exit status 2 */
    STATUS_FAILED,      /* the work was tried and failed */
    STATUS_NO_MEMORY,   /* a tensor or a data set did not fit */
    STATUS_BROKEN,      /* a peer went away; the real cause is known elsewhere */
    STATUS_INTERRUPTED, /* someone asked for the work to end */
    STATUS_UNANIMOUS,   /* all workers found the failure together, so no one rank caused it */

    /* See worker/elastic/engine.h. STATUS_RETRY stays within a process. */
    STATUS_RETRY,
    STATUS_REJOIN,

    STATUS_DEVICE_FAULT, /* this process can no longer use its GPU, though a new one may */
};

struct error {
    char message[4096];
};

#define PRINTF_LIKE(at) __attribute__((format(printf, at, (at) + 1)))

/* Each yields `status`. They are macros so that static analysers can see that. */
#define error_set(err, status, ...) (error_format(err, __VA_ARGS__), (status))
#define error_set_errno(err, status, ...) (error_format_errno(err, __VA_ARGS__), (status))
#define error_wrap(err, status, ...) (error_prefix(err, __VA_ARGS__), (status))

void error_format(struct error *err, const char *format, ...) PRINTF_LIKE(2);

/* Reads "<format>: <what errno says>". */
void error_format_errno(struct error *err, const char *format, ...) PRINTF_LIKE(2);

/* Reads "<format>: <the message so far>". */
void error_prefix(struct error *err, const char *format, ...) PRINTF_LIKE(2);

/* Reads "<the message so far>; <format>". */
void error_advise(struct error *err, const char *format, ...) PRINTF_LIKE(2);

/* For a number that came from another process. Unknown ones are failures. */
enum status status_from_wire(int number);

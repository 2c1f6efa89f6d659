#include "base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

static void append(struct error *err, const char *separator, const char *more)
{
    size_t length = strlen(err->message);
    if (snprintf(err->message + length, sizeof err->message - length, "%s%s", separator, more) < 0)
        err->message[length] = '\0';
}

void error_advise(struct error *err, const char *format, ...)
{
    struct error advice;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(advice.message, sizeof advice.message, format, arguments);
    va_end(arguments);
    append(err, "; ", advice.message);
}

void error_format(struct error *err, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(err->message, sizeof err->message, format, arguments);
    va_end(arguments);
}

void error_format_errno(struct error *err, const char *format, ...)
{
    const char *cause = strerror(errno);

    va_list arguments;
    va_start(arguments, format);
    vsnprintf(err->message, sizeof err->message, format, arguments);
    va_end(arguments);
    append(err, ": ", cause);
}

void error_prefix(struct error *err, const char *format, ...)
{
    struct error cause = *err;

    va_list arguments;
    va_start(arguments, format);
    vsnprintf(err->message, sizeof err->message, format, arguments);
    va_end(arguments);
    append(err, ": ", cause.message);
}

enum status status_from_wire(int number)
{
    bool travels = number >= STATUS_OK && number <= STATUS_DEVICE_FAULT && number != STATUS_RETRY;
    return travels ? (enum status)number : STATUS_FAILED;
}

#include "plugins/loader/verdict.h"

#include <stdio.h>

void verdict_vfail(struct verdict *verdict, const char *format, va_list arguments)
{
    if (!verdict->failed)
        vsnprintf(verdict->reason.message, sizeof verdict->reason.message, format, arguments);
    verdict->failed = true;
}

void verdict_fail(struct verdict *verdict, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    verdict_vfail(verdict, format, arguments);
    va_end(arguments);
}

enum status verdict_take(struct verdict *verdict, troupe_status returned, struct error *err)
{
    if (verdict->failed) {
        verdict->failed = false;
        return error_set(err, STATUS_FAILED, "%s", verdict->reason.message);
    }
    if (returned != TROUPE_OK)
        return error_set(err, STATUS_FAILED, "returned %d, with no message from troupe_fail", returned);
    return STATUS_OK;
}

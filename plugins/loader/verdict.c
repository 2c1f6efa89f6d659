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

bool verdict_note(struct verdict *verdict, enum status status, const struct error *err)
{
    verdict->is_broken |= status == STATUS_BROKEN && !verdict->failed;
    if (status != STATUS_OK)
        verdict_fail(verdict, "%s", err->message);
    return status == STATUS_OK;
}

enum status verdict_take(struct verdict *verdict, troupe_status returned, struct error *err)
{
    if (verdict->failed) {
        enum status status = verdict->is_broken ? STATUS_BROKEN : STATUS_FAILED;
        verdict->failed = verdict->is_broken = false;
        return error_set(err, status, "%s", verdict->reason.message);
    }
    if (returned != TROUPE_OK)
        return error_set(err, STATUS_FAILED, "returned %d, with no message from troupe_fail", returned);
    return STATUS_OK;
}

#include "plugins/loader/call_result.h"

#include <stdio.h>

void call_result_vfail(struct call_result *call_result, const char *format, va_list arguments)
{
    if (!call_result->failed)
        vsnprintf(call_result->reason.message, sizeof call_result->reason.message, format, arguments);
    call_result->failed = true;
}

void call_result_fail(struct call_result *call_result, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    call_result_vfail(call_result, format, arguments);
    va_end(arguments);
}

bool call_result_note(struct call_result *call_result, enum status status, const struct error *err)
{
    call_result->is_broken |= status == STATUS_BROKEN && !call_result->failed;
    if (status != STATUS_OK)
        call_result_fail(call_result, "%s", err->message);
    return status == STATUS_OK;
}

enum status call_result_take(struct call_result *call_result, troupe_status returned, struct error *err)
{
    if (call_result->failed) {
        enum status status = call_result->is_broken ? STATUS_BROKEN : STATUS_FAILED;
        call_result->failed = call_result->is_broken = false;
        return error_set(err, status, "%s", call_result->reason.message);
    }
    if (returned != TROUPE_OK)
        return error_set(err, STATUS_FAILED, "returned %d, with no message from troupe_fail", returned);
    return STATUS_OK;
}

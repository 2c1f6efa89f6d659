#include "plugins/loader/call_result.h"

#include <stdio.h>

void call_result_vfail(struct call_result *result, const char *format, va_list arguments)
{
    if (!result->failed)
        vsnprintf(result->reason.message, sizeof result->reason.message, format, arguments);
    result->failed = true;
}

void call_result_fail(struct call_result *result, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    call_result_vfail(result, format, arguments);
    va_end(arguments);
}

bool call_result_note(struct call_result *result, enum status status, const struct error *err)
{
    if (!result->failed && (status == STATUS_BROKEN || status == STATUS_DEVICE_FAULT))
        result->excuse = status;
    if (status != STATUS_OK)
        call_result_fail(result, "%s", err->message);
    return status == STATUS_OK;
}

enum status call_result_take(struct call_result *result, troupe_status returned, struct error *err)
{
    if (result->failed) {
        enum status status = result->excuse != STATUS_OK ? result->excuse : STATUS_FAILED;
        result->failed = false;
        result->excuse = STATUS_OK;
        return error_set(err, status, "%s", result->reason.message);
    }
    if (returned != TROUPE_OK)
        return error_set(err, STATUS_FAILED, "returned %d, with no message from troupe_fail", returned);
    return STATUS_OK;
}

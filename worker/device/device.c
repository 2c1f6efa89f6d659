#include "worker/device/device.h"

#include "worker/device/cpu/cpu.h"

#include <string.h>

const struct device_ops *const devices[] = {&cpu_device, NULL};

enum status device_find(const char *name, const struct device_ops **out, struct error *err)
{
    struct text available = {0};
    const struct device_ops *const *device = devices;
    for (; *device && strcmp(name, "auto") != 0 && strcmp(name, (*device)->name) != 0; device++)
        text_printf(&available, ", %s", (*device)->name);

    *out = *device;
    if (!*device)
        error_format(err, "%s is not in this build (available: auto%s)", name, text_string(&available));
    text_free(&available);
    return *device ? STATUS_OK : STATUS_INVALID;
}

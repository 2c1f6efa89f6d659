#include "rpc/job/owner_settings.h"

#include "base/path.h"
#include "base/scalar.h"
#include "rpc/job/job.h"
#include "rpc/proto/message.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_NAME_BYTES = 32 };

enum setting { GPUS, CPUS, TIME, PRIORITY, WEIGHT, UNIX_USER, CHECKPOINT_ROOT };
static const char *const names[] = {"gpus",   "cpus",      "time_limit",      "priority",
                                    "weight", "unix_user", "checkpoint_root", NULL};

/* It names a folder too. */
enum status owner_check_name(const char *name, struct error *err)
{
    if (strlen(name) <= MAX_NAME_BYTES && fnmatch("[a-z]*([-a-z0-9_.])", name, FNM_EXTMATCH) == 0)
        return STATUS_OK;
    return error_set(err, STATUS_INVALID,
                     "expected a name of up to %d small letters, digits, '.', '_' and '-', which begins with "
                     "a letter, found %s",
                     MAX_NAME_BYTES, format_quoted(name).string);
}

OwnerSettings *owner_settings_create(void)
{
    OwnerSettings *settings = message_create(&owner_settings__descriptor);
    settings->weight = 1;
    return settings;
}

static bool set_string(char **field, const char *value)
{
    message_set_string(field, string_copy(value ? value : ""));
    return true;
}

static bool set_time(OwnerSettings *settings, const char *value, struct error *err)
{
    int64_t milliseconds = 0;
    bool is_good = !value || scalar_duration(value, (struct bounds)JOB_TIME_LIMITS, &milliseconds, err);
    settings->time_limit_case =
        value ? OWNER_SETTINGS__TIME_LIMIT_SECONDS : OWNER_SETTINGS__TIME_LIMIT__NOT_SET;
    settings->seconds = (double)milliseconds / 1e3;
    return is_good;
}

/* `value` is NULL for the default. */
static bool set(OwnerSettings *settings, enum setting setting, const char *value, struct error *err)
{
    switch (setting) {
    case GPUS:
        settings->gpu_limit_case =
            value ? OWNER_SETTINGS__GPU_LIMIT_GPUS : OWNER_SETTINGS__GPU_LIMIT__NOT_SET;
        return !value || scalar_number(value, (struct bounds){.most = 1e6}, &settings->gpus, err);
    case CPUS:
        settings->cpu_limit_case =
            value ? OWNER_SETTINGS__CPU_LIMIT_CPUS : OWNER_SETTINGS__CPU_LIMIT__NOT_SET;
        return !value || scalar_integer(value, 0, INT32_MAX, &settings->cpus, err);
    case TIME:
        return set_time(settings, value, err);
    case PRIORITY:
        return scalar_integer(value ? value : "0", 0, 1000000, &settings->priority, err);
    case WEIGHT:
        return scalar_number(value ? value : "1", (struct bounds){.least = 0.001, .most = 1000},
                             &settings->weight, err);
    case UNIX_USER:
        if (value && fnmatch("+([-a-zA-Z0-9_.@$])", value, FNM_EXTMATCH) != 0)
            return error_set(err, false, "expected a user's name, found %s", format_quoted(value).string);
        return set_string(&settings->unix_user, value);
    case CHECKPOINT_ROOT:
        if (value && (*value != '/' || !path_is_confined(value + 1)))
            return error_set(err, false, "expected a plain absolute path, with no slash at its end, found %s",
                             format_quoted(value).string);
        return set_string(&settings->checkpoint_root, value);
    }
    return false;
}

enum status owner_settings_change(OwnerSettings *settings, const char *setting, struct error *err)
{
    const char *equals = strchr(setting, '=');
    if (!equals)
        return error_set(err, STATUS_INVALID, "expected KEY=VALUE, found %s", format_quoted(setting).string);

    int index;
    char *key = string_format("%.*s", (int)(equals - setting), setting);
    bool is_known = scalar_choice(key, names, &index, err);
    free(key);
    if (!is_known)
        return STATUS_INVALID;
    return set(settings, (enum setting)index, strcmp(equals + 1, "none") == 0 ? NULL : equals + 1, err)
               ? STATUS_OK
               : error_wrap(err, STATUS_INVALID, "%s", names[index]);
}

static void write_setting(enum setting setting, bool is_set, const char *value, struct text *out)
{
    char *word = string_format("%s=%s", names[setting], value);
    if (is_set)
        text_add_shell_word(out, word);
    free(word);
}

void owner_settings_write(const OwnerSettings *settings, struct text *out)
{
    write_setting(GPUS, settings->gpu_limit_case, format_number(settings->gpus).string, out);
    write_setting(CPUS, settings->cpu_limit_case, format_number((double)settings->cpus).string, out);
    write_setting(TIME, settings->time_limit_case, format_duration(settings->seconds).string, out);
    write_setting(PRIORITY, settings->priority != 0, format_number((double)settings->priority).string, out);
    write_setting(WEIGHT, settings->weight != 1, format_number(settings->weight).string, out);
    write_setting(UNIX_USER, *settings->unix_user, settings->unix_user, out);
    write_setting(CHECKPOINT_ROOT, *settings->checkpoint_root, settings->checkpoint_root, out);
}

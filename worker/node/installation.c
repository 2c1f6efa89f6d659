#include "worker/node/installation.h"

#include "base/file.h"
#include "base/memory.h"
#include "worker/node/installer.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* By the agent's own environment, since a job's may lead into its working directory. Empty if that does not
 * say. */
static char *cache_home(void)
{
    const char *cache = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
    if (cache && *cache == '/')
        return string_copy(cache);
    return home && *home == '/' ? path_join(home, ".cache") : string_copy("");
}

void installation_describe(const SpawnOrder *order, const char *home, struct strings *words,
                           struct strings *env)
{
    const RequirementsSpec *requirements = order->requirements;
    strings_add(words, path_of_program());
    strings_add(words, string_copy("_install"));
    strings_add(words, string_copy("--"));
    strings_add(words, home ? path_join(home, ".cache") : cache_home());
    strings_add(words, string_copy(requirements->file));

    struct text packages = {0};
    text_printf(&packages, INSTALLER_PACKAGES_VARIABLE "=");
    for (size_t i = 0; i < requirements->n_packages; i++)
        text_printf(&packages, "%s\n", requirements->packages[i]);
    strings_add(env, packages.data);
    strings_add(env, string_format(INSTALLER_PINS_VARIABLE "=%s", order->pins));

    struct text secrets = {0};
    text_printf(&secrets, INSTALLER_SECRETS_VARIABLE "=");
    for (size_t i = 0; i < order->n_passed_env; i++)
        text_printf(&secrets, "%.*s ", (int)strcspn(order->passed_env[i], "="), order->passed_env[i]);
    strings_add(env, secrets.data);
}

/* NULL if the report has another outcome. */
static char *after_outcome(const struct installation *installation, const char *line)
{
    return strncmp(text_string(&installation->report), line, strlen(line)) == 0
               ? installation->report.data + strlen(line)
               : NULL;
}

static void close_pipe(struct installation *installation)
{
    watch_stop(installation->watch);
    installation->watch = NULL;
    if (installation->fd >= 0)
        close(installation->fd);
    installation->fd = -1;
}

char *installation_read(struct installation *installation)
{
    if (installation->fd < 0)
        return NULL;

    char buffer[4096];
    ssize_t length;
    while ((length = read(installation->fd, buffer, sizeof buffer)) > 0)
        text_append(&installation->report, buffer, (size_t)length);
    if (length < 0 && errno == EAGAIN)
        return NULL;

    close_pipe(installation);
    char *pins = after_outcome(installation, "installed\n");
    installation->is_pending = !pins;
    return pins;
}

void installation_explain(const struct installation *installation, const char *node, ActorEnd *end)
{
    const char *unmet = after_outcome(installation, "unmet\n");
    const char *why = unmet ? unmet : after_outcome(installation, INSTALLER_FAILED);
    char *fault = string_format("did not start on node %s: requirements: %s%s", node,
                                why ? "" : "their installer ", why ? why : end->fault);
    free(end->fault);
    end->fault = fault;
    end->has_not_started = true;
    end->has_unmet_requirements = unmet != NULL;
}

void installation_close(struct installation *installation)
{
    close_pipe(installation);
    text_free(&installation->report);
}

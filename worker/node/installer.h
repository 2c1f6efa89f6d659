/* `troupe _install`: the first program in the process of a command that has requirements. It chooses the base
 * Python, finds the files that the requirements name, and has that Python run worker/node/installer/. That
 * finds or builds the environment, and becomes the command. installation.h has what they tell the agent. */
#pragma once

/* Not arguments, since a requirement's URL may hold a password. */
#define INSTALLER_PACKAGES_VARIABLE "TROUPE_INSTALL_PACKAGES"
#define INSTALLER_PINS_VARIABLE "TROUPE_INSTALL_PINS"

/* The names of those whose values its errors must not show. */
#define INSTALLER_SECRETS_VARIABLE "TROUPE_INSTALL_SECRETS"

#define INSTALLER_FAILED "failed\n"

/* `cache_home` and `file` may be empty. `command` has NULL last. Returns only on failure, having reported it.
 */
void installer_exec(const char *cache_home, const char *file, char *const *command);

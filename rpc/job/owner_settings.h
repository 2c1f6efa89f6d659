/* An owner's name, and the text form of what an administrator sets for one. */
#pragma once

#include "base/text.h"
#include "rpc/proto/owners.pb-c.h"

#define OWNER_OF_CLUSTER "admin" /* whom the cluster's own token stands for */

enum status owner_check_name(const char *name, struct error *err);

/* With the defaults. The caller calls message_free. */
OwnerSettings *owner_settings_create(void);

/* Takes KEY=VALUE. The value "none" puts the default back. */
enum status owner_settings_change(OwnerSettings *settings, const char *setting, struct error *err);

/* Appends those that are not the default, in that form. */
void owner_settings_write(const OwnerSettings *settings, struct text *out);

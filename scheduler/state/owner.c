#include "scheduler/state/owner.h"

#include "base/clock.h"
#include "rpc/job/owner_settings.h"
#include "rpc/proto/message.h"

#include <math.h>
#include <string.h>

StoredOwner *owner_create(const char *name)
{
    StoredOwner *owner = message_create(&stored_owner__descriptor);
    owner->name = string_copy(name);
    owner->created = clock_unix_seconds();
    owner->settings = owner_settings_create();
    return owner;
}

struct owner_limits owner_limits_of(const OwnerSettings *settings)
{
    return (struct owner_limits){settings->cpu_limit_case ? settings->cpus : CORE_NO_LIMIT,
                                 settings->gpu_limit_case ? llround(settings->gpus * CORE_WHOLE_GPU)
                                                          : CORE_NO_LIMIT,
                                 settings->weight};
}

static enum status restore_owner(void *context, int64_t number, const ProtobufCBinaryData blobs[2],
                                 struct error *err)
{
    struct scheduler *scheduler = context;
    StoredOwner *owner = message_unpack(&stored_owner__descriptor, blobs[0]);
    if (!owner || !owner->settings || (size_t)number != scheduler->owner_count) {
        message_free(owner);
        return error_set(err, STATUS_INVALID, "the record of an owner in " STORE_FILE_NAME " is damaged");
    }

    *APPEND(scheduler->owners, scheduler->owner_count) = owner;
    struct core_owner *account = core_owner(&scheduler->core, (uint32_t)number);
    account->limits = owner_limits_of(owner->settings);
    account->recent_usage = owner->recent_usage;
    return STATUS_OK;
}

enum status owners_restore(struct scheduler *scheduler, struct error *err)
{
    enum status status = store_read_owners(scheduler->store, restore_owner, scheduler, err);
    if (status != STATUS_OK || scheduler->owner_count > 0)
        return status;

    StoredOwner *first = owner_create(OWNER_OF_CLUSTER);
    first->is_administrator = true;
    return owner_replace(scheduler, 0, first, err);
}

void owners_store_usage(struct scheduler *scheduler)
{
    struct error err; /* if this fails, the next time makes up for it */
    if (scheduler->owner_count < 2)
        return;

    enum status status = store_begin(scheduler->store, &err);
    for (uint32_t number = 0; status == STATUS_OK && number < scheduler->owner_count; number++) {
        scheduler->owners[number]->recent_usage = core_owner(&scheduler->core, number)->recent_usage;
        status = store_write_owner(scheduler->store, number, scheduler->owners[number], &err);
    }
    store_commit(scheduler->store, status, &err);
}

uint32_t owner_number(const struct scheduler *scheduler, const char *name)
{
    uint32_t number = 0;
    while (number < scheduler->owner_count && strcmp(scheduler->owners[number]->name, name) != 0)
        number++;
    return number;
}

enum status owner_replace(struct scheduler *scheduler, uint32_t number, StoredOwner *owner, struct error *err)
{
    enum status status = store_write_owner(scheduler->store, number, owner, err);
    if (status != STATUS_OK) {
        message_free(owner);
        return status;
    }

    if (number == scheduler->owner_count)
        (void)APPEND(scheduler->owners, scheduler->owner_count);
    message_free(scheduler->owners[number]);
    scheduler->owners[number] = owner;
    return STATUS_OK;
}

#include "worker/train/regroup.h"

#include "base/fault.h"
#include "rpc/proto/message.h"
#include "worker/train/facts.h"

#include <stdlib.h>
#include <string.h>

/* Stations */

static void describe_post(const struct station *station, Endpoint *endpoint)
{
    if (!station || !station->is_whole)
        return;

    HeldShards *post = *APPEND(endpoint->held, endpoint->n_held) = message_create(&held_shards__descriptor);
    post->generation = station->generation;
    post->rank = (uint32_t)station->rank;
    for (size_t rank = 0; rank < station->plan.world_size; rank++)
        *APPEND(post->nodes, post->n_nodes) = station->nodes[rank];
}

void trainer_describe(const struct trainer *trainer, Endpoint *endpoint)
{
    if (!trainer->course)
        return;

    describe_post(trainer->station, endpoint);
    for (size_t i = 0; i < trainer->former_count; i++)
        describe_post(trainer->formers[i], endpoint);
    endpoint->ticks = trainer->course->ticks;
    endpoint->stage = trainer->course->stage;
    endpoint->step = trainer->course->state->step;
    endpoint->updated_in = trainer->course->updated_in;
    endpoint->calls_done = trainer->hooks.done;
    endpoint->was_cut_short = trainer->hooks.was_cut_short;
}

/* A leaver's hooks go on seeing the station that it had. */
void muster_move_in(const struct muster *muster)
{
    struct trainer *trainer = muster->trainer;
    if (trainer->station && !muster->is_leaver)
        *APPEND(trainer->formers, trainer->former_count) = trainer->station;
    for (size_t i = trainer->former_count; i-- > 0;) {
        if (!trainer->formers[i]->is_whole) {
            station_destroy(trainer->formers[i]);
            trainer->formers[i] = trainer->formers[--trainer->former_count];
        }
    }

    if (muster->is_leaver)
        *APPEND(trainer->formers, trainer->former_count) = muster->station;
    else
        trainer->station = muster->station;
}

/* So that hooks which fire before the next attempt find parameters. */
static void move_back(struct trainer *trainer)
{
    struct station *station = trainer->station;
    if (station && !station->is_whole && trainer->former_count > 0 &&
        trainer->formers[trainer->former_count - 1]->is_whole) {
        trainer->station = trainer->formers[trainer->former_count - 1];
        trainer->formers[trainer->former_count - 1] = station;
    }
}

void trainer_drop_formers(struct trainer *trainer)
{
    while (trainer->former_count > 0)
        station_destroy(trainer->formers[--trainer->former_count]);
    free(trainer->formers);
    trainer->formers = NULL;
}

/* Those that it has, the present one last; NULL past that. */
static struct station *station_kept(const struct trainer *trainer, size_t index)
{
    return index < trainer->former_count    ? trainer->formers[index]
           : index == trainer->former_count ? trainer->station
                                            : NULL;
}

/* Talking */

enum status muster_share(const struct muster *muster, size_t root, const void *message,
                         const ProtobufCMessageDescriptor *descriptor, void *out, struct error *err)
{
    struct text packed = {0};
    if (muster->rank == root)
        message_pack(message, &packed);

    uint64_t size = packed.length;
    struct operation broadcast = {OPERATION_BROADCAST,   ITEM_BYTE, &size,
                                  sizeof size,           (int)root, .is_on_host = true,
                                  .purpose = "a regroup"};
    enum status status = collective_run(muster->group, &broadcast, err);
    if (status == STATUS_OK) {
        text_extend(&packed, size - packed.length);
        broadcast.buffer = packed.data;
        broadcast.count = size;
        status = collective_run(muster->group, &broadcast, err);
    }

    void *copy = status == STATUS_OK ? message_unpack(descriptor, message_bytes(&packed)) : NULL;
    memcpy(out, &copy, sizeof copy);
    text_free(&packed);
    return copy || status != STATUS_OK
               ? status
               : error_set(err, STATUS_FAILED, "rank %zu runs another release of troupe", root);
}

enum status muster_compare(const struct muster *muster, const Course *theirs, size_t their_rank,
                           struct error *err)
{
    const Course *ours = muster->trainer->own;
    struct text differences = {0};
    char *there = string_format("on rank %zu", their_rank);
    bool are_same =
        facts_compare(ours->state->facts, ours->state->n_facts, theirs->state->facts, theirs->state->n_facts,
                      there, &differences) &&
        facts_compare(ours->facts, ours->n_facts, theirs->facts, theirs->n_facts, there, &differences);
    enum status status = are_same
                             ? STATUS_OK
                             : error_set(err, STATUS_INVALID, "the workers have not loaded the same job: %s",
                                         differences.data);
    text_free(&differences);
    free(there);
    return status;
}

/* The course */

/* The one that is furthest; SIZE_MAX if none has any state. */
static size_t find_donor(const Members *roster)
{
    size_t donor = SIZE_MAX;
    for (size_t rank = 0; rank < roster->n_endpoints; rank++)
        if (roster->endpoints[rank]->n_held > 0 &&
            (donor == SIZE_MAX || roster->endpoints[rank]->ticks > roster->endpoints[donor]->ticks))
            donor = rank;
    return donor;
}

/* Takes `course`. A checkpoint of its step that a failure left unfinished is taken again. */
static void adopt_course(const struct muster *muster, Course *course)
{
    struct trainer *trainer = muster->trainer;
    int64_t lag = trainer->course ? course->state->step - trainer->course->state->step : 0;
    struct station *station;
    for (size_t i = 0; lag != 0 && (station = station_kept(trainer, i)); i++) {
        station->is_whole &= lag == 1 && station->generation == course->updated_in;
        if (station->is_whole)
            station_update(station, course);
    }

    const Members *roster = muster->roster;
    if (course->checkpointed == course->state->step && course->updated_in &&
        (roster->n_checkpoints == 0 || roster->checkpoints[0] != course->checkpointed)) {
        course->checkpointed = -1;
        course->wants_checkpoint = true;
    }
    message_free(trainer->course);
    trainer->course = course;
}

/* The callbacks */

static bool is_veteran(const Endpoint *endpoint, const Endpoint *donor)
{
    for (size_t i = 0; i < endpoint->n_held; i++)
        if (post_is_usable(endpoint->held[i], endpoint, donor))
            return true;
    return false;
}

/* The worker whose callbacks others take after: one that was cut short in the earliest call, or else the
 * donor. */
static size_t find_model(const Members *roster, size_t donor)
{
    size_t model = donor;
    for (size_t rank = 0; rank < roster->n_endpoints; rank++) {
        const Endpoint *endpoint = roster->endpoints[rank], *best = roster->endpoints[model];
        if (endpoint->was_cut_short && is_veteran(endpoint, roster->endpoints[donor]) &&
            (!best->was_cut_short || endpoint->calls_done < best->calls_done))
            model = rank;
    }
    return model;
}

static bool needs_legacy(const Endpoint *endpoint, const Endpoint *model, const Endpoint *donor)
{
    return !is_veteran(endpoint, donor) || (model->was_cut_short && endpoint->calls_done > model->calls_done);
}

/* Leaves *out NULL if nobody needs it. */
static enum status share_legacy(const struct muster *muster, size_t model, const Endpoint *donor,
                                Legacy **out, struct error *err)
{
    struct trainer *trainer = muster->trainer;
    bool is_needed = false;
    for (size_t rank = 0; rank < muster->station->plan.world_size; rank++)
        is_needed |= needs_legacy(muster->roster->endpoints[rank], muster->roster->endpoints[model], donor);
    if (!is_needed)
        return STATUS_OK;

    TrainerState *state = trainer->course->state;
    enum status status =
        muster->rank == model && trainer->hooks.are_set_up ? callbacks_save(trainer, err) : STATUS_OK;
    Legacy legacy = LEGACY__INIT;
    legacy.callbacks = state->callbacks;
    legacy.n_callbacks = trainer->hooks.are_set_up ? state->n_callbacks : 0;
    legacy.logged = trainer->hooks.logged;
    if (status == STATUS_OK)
        status = muster_share(muster, model, &legacy, &legacy__descriptor, out, err);
    MESSAGE_CLEAR(state, callbacks);
    return status;
}

/* Fires a stage's hook for the callbacks that the others have fired it for. */
static enum status catch_up_on(struct trainer *trainer, enum stage stage, struct error *err)
{
    const Course *course = trainer->course;
    int hook = stage_hook(stage);
    bool is_one_more_done = trainer->hooks.done > course->calls;
    enum status status = STATUS_OK;
    for (size_t i = 0; status == STATUS_OK && stage <= course->stage && i < trainer->workload.callback_count;
         i++) {
        bool is_past = stage < course->stage || i < course->callback;
        if (is_past || is_one_more_done)
            status = callback_fire_unnumbered(trainer, i, hook, err);
        is_one_more_done &= is_past || !trainer->workload.callbacks[i].table.hooks[hook].function;
    }
    return status;
}

static enum status catch_up(struct trainer *trainer, struct error *err)
{
    static const struct {
        enum stage opening, closing;
    } spans[] = {
        {STAGE_SETUP, STAGE_DONE},
        {STAGE_FIT_START, STAGE_DONE},
        {STAGE_TRAIN_START, STAGE_DONE},
        {STAGE_EPOCH_START, STAGE_EPOCH_END},
        {STAGE_VALIDATION_START, STAGE_VALIDATION_END},
        {STAGE_VALIDATION_EPOCH_START, STAGE_VALIDATION_EPOCH_END},
    };
    enum status status = STATUS_OK;
    trainer->hooks.company = COMPANY_CATCHING_UP;
    trainer->hooks.are_set_up = true;
    for (size_t i = 0; status == STATUS_OK && i < COUNT_OF(spans); i++)
        if (trainer->course->stage <= spans[i].closing)
            status = catch_up_on(trainer, spans[i].opening, err);
    trainer->hooks.company = COMPANY_ALL;
    return status;
}

static enum status take_after(struct trainer *trainer, const Endpoint *model, const Legacy *legacy,
                              struct error *err)
{
    TrainerState *state = trainer->course->state;
    trainer->hooks.done = model->calls_done;
    trainer->hooks.logged = legacy->logged;
    enum status status = trainer->hooks.are_set_up ? STATUS_OK : catch_up(trainer, err);

    for (size_t i = 0; i < legacy->n_callbacks; i++)
        *MESSAGE_APPEND(state, callbacks) = message_copy(legacy->callbacks[i]);
    for (size_t i = 0; status == STATUS_OK && i < trainer->workload.callback_count; i++)
        status = callback_fire_unnumbered(trainer, i, TROUPE_ID_on_load_checkpoint, err);
    MESSAGE_CLEAR(state, callbacks);
    return status;
}

/* The whole */

static enum status take_shards(const struct muster *muster, const struct inheritance *inheritance,
                               struct error *err)
{
    const struct station *old = NULL, *station;
    for (size_t i = 0; (station = station_kept(muster->trainer, i)); i++)
        old = station->generation == inheritance->generation ? station : old;

    enum status status = muster->is_leaver ? STATUS_OK : station_open(muster->station, err);
    FAULT_POINT("regroup-open");
    if (status == STATUS_OK)
        status = shards_move(muster, inheritance, old, err);
    FAULT_POINT("regroup-move");
    return status == STATUS_OK && !muster->is_leaver ? station_gather(muster->station, err) : status;
}

static enum status carry_over(const struct muster *muster, size_t donor,
                              const struct inheritance *inheritance, struct error *err)
{
    struct trainer *trainer = muster->trainer;
    Endpoint *const *endpoints = muster->roster->endpoints;
    size_t model = find_model(muster->roster, donor);
    Course *course = NULL;
    Legacy *legacy = NULL;
    enum status status = muster_share(muster, donor, trainer->course, &course__descriptor, &course, err);
    FAULT_POINT("regroup-course");
    if (status == STATUS_OK) {
        adopt_course(muster, course);
        trainer->hooks.call = course->calls;
        status = muster_compare(muster, course, donor, err);
    }
    if (status == STATUS_OK)
        status = share_legacy(muster, model, endpoints[donor], &legacy, err);

    muster_move_in(muster);
    if (status == STATUS_OK)
        status = take_shards(muster, inheritance, err);
    if (status == STATUS_OK && legacy && !muster->is_leaver &&
        needs_legacy(endpoints[muster->rank], endpoints[model], endpoints[donor]))
        status = take_after(trainer, endpoints[model], legacy, err);
    if (status == STATUS_OK)
        wishes_keep(&trainer->hooks.wishes, course->agreed_calls, trainer->hooks.done);
    message_free(legacy);
    return status;
}

static enum status commit(const struct muster *muster, struct error *err)
{
    struct device *device = muster->trainer->device;
    enum status status = device->ops->download(device, NULL, NULL, 0, err);
    muster->station->is_whole = status == STATUS_OK && !muster->is_leaver;
    FAULT_POINT("regroup-whole");

    struct operation barrier = {OPERATION_ALL_REDUCE, ITEM_DOUBLE,        &(double){0},
                                .count = 1,           .is_on_host = true, .purpose = "the end of a regroup"};
    return status == STATUS_OK ? collective_run(muster->group, &barrier, err) : status;
}

static void announce(struct trainer *trainer, bool is_restored)
{
    GroupReady group_ready = GROUP_READY__INIT;
    group_ready.generation = trainer->station->generation;
    group_ready.step = trainer->course->state->step;
    group_ready.is_restored = is_restored;
    group_ready.next_record = trainer->course->state->next_record;
    group_ready.data = facts_describe_data(trainer->own);

    ActorReport report = ACTOR_REPORT__INIT;
    report.kind_case = ACTOR_REPORT__KIND_GROUP_READY;
    report.group_ready = &group_ready;
    trainer_replay(trainer);
    actor_report(trainer->actor, &report);
    free(group_ready.data);
}

/* Until training has begun there is nothing worth carrying over. */
enum status regroup(const struct muster *muster, struct error *err)
{
    struct trainer *trainer = muster->trainer;
    struct inheritance inheritance;
    size_t donor = find_donor(muster->roster);
    bool is_restored = donor == SIZE_MAX || muster->roster->endpoints[donor]->stage <= STAGE_TRAIN_START ||
                       !inheritance_find(muster, muster->roster->endpoints[donor], &inheritance);
    enum status status = is_restored ? restore(muster, err) : carry_over(muster, donor, &inheritance, err);
    if (!is_restored)
        inheritance_free(&inheritance);
    if (status == STATUS_OK)
        status = commit(muster, err);
    move_back(trainer);
    if (status != STATUS_OK || muster->is_leaver)
        return status == STATUS_OK ? error_set(err, STATUS_BROKEN, "it has handed its shards over") : status;

    FAULT_POINT("regroup-commit");
    trainer->hooks.was_cut_short = false;
    if (muster->rank == 0)
        announce(trainer, is_restored);
    trainer_drop_formers(trainer);

    bool is_told =
        !is_restored && trainer->hooks.are_set_up && callbacks_have(trainer, TROUPE_ID_on_membership_change);
    trainer->course->owes_agreement |= is_told;
    for (size_t i = 0; status == STATUS_OK && is_told && i < trainer->workload.callback_count; i++)
        status = callback_fire_unnumbered(trainer, i, TROUPE_ID_on_membership_change, err);
    return status;
}

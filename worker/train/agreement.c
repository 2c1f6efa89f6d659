/* How the workers come to one mind: the vote, and the granting of callbacks' wishes. */
#include "plugins/loader/kind.h"
#include "worker/train/trainer.h"

#include <stdio.h>

enum status trainer_vote(struct trainer *trainer, struct error *err)
{
    struct vote *vote = &trainer->station->vote;
    vote->cast->pauses = trainer->stop_request.pause;
    vote->cast->interrupts = trainer->stop_request.interrupt;

    enum status status = vote_hold(vote, err);
    if (status == STATUS_OK) {
        trainer->is_pausing = vote->tally->pauses > 0;
        trainer->is_interrupted = vote->tally->interrupts > 0;
    }
    return status;
}

void trainer_record(struct trainer *trainer, Record *record)
{
    course_forget_records(trainer->course, actor_acknowledged(trainer->actor, trainer->station->generation));
    course_add_record(trainer->course, record);
    if (trainer->station->rank == 0)
        actor_publish(trainer->actor, record);
}

void trainer_replay(struct trainer *trainer)
{
    for (size_t i = 0; i < trainer->course->n_records; i++)
        actor_publish(trainer->actor, trainer->course->records[i]);
}

enum status trainer_hear_wishes(struct trainer *trainer, int hook, struct wishes *out, struct error *err)
{
    const struct station *station = trainer->station;
    char purpose[96];
    snprintf(purpose, sizeof purpose, "the meeting that follows %s", plugin_kind_callback.hooks[hook].name);
    return wishes_gather(&trainer->hooks.wishes, station->group, station->rank, station->plan.world_size,
                         purpose, out, err);
}

static void grant(struct trainer *trainer, const struct wish *wish)
{
    trainer->course->state->is_stopping |= wish->kind == WISH_STOP;
    trainer->course->wants_checkpoint |= wish->kind == WISH_CHECKPOINT;
    if (wish->kind != WISH_METRIC)
        return;

    MetricRecord metric = METRIC_RECORD__INIT;
    metric.step = wish->step;
    metric.name = (char *)wish->name;
    metric.value = wish->value;
    Record record = RECORD__INIT;
    record.kind_case = RECORD__KIND_METRIC;
    record.metric = &metric;
    trainer_record(trainer, &record);
    course_set_metric(trainer->course, wish->name, wish->value, wish->step);
}

enum status trainer_agree(struct trainer *trainer, int hook, struct error *err)
{
    Course *course = trainer->course;
    struct wishes all;
    const struct wish *rate = NULL;
    enum status status = trainer_hear_wishes(trainer, hook, &all, err);
    if (status == STATUS_OK)
        status = wishes_find_rate(&all, &rate, err);

    if (status == STATUS_OK) {
        for (size_t i = 0; i < all.count; i++)
            grant(trainer, &all.items[i]);
        if (rate) {
            course->state->rate_case = TRAINER_STATE__RATE_LEARNING_RATE;
            course->state->learning_rate = rate->value;
        }
        trainer->hooks.wishes.count = 0;
        course->agreed_calls = trainer->hooks.call;
        course->owes_agreement = false;
    }
    wishes_free(&all);
    return status;
}

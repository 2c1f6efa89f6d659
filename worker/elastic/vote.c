#include "worker/elastic/vote.h"

static void pass(struct votes *votes, const void *tally, size_t bytes)
{
    text_truncate(&votes->tally, 0);
    if (bytes > 0)
        text_append(&votes->tally, tally, bytes);
    votes->progress.votes++;
    votes->progress.is_voting = false;
}

void votes_leave_boundary(struct votes *votes)
{
    votes->place_before = votes->progress.place;
    if (votes->progress.place == PROGRESS__PLACE__AT_BOUNDARY)
        votes->progress.place = PROGRESS__PLACE__PAST_BOUNDARY;
}

enum status vote_cast(struct votes *votes, const struct process_group *group, struct device *device,
                      const struct ballot *ballot, struct error *err)
{
    double nothing = 0; /* an all-reduce needs an item to be a barrier */
    struct operation sum = {
        OPERATION_ALL_REDUCE,
        ITEM_DOUBLE,
        .buffer = ballot->count > 0 ? ballot->values : &nothing,
        .count = size_max(1, ballot->count),
        .is_on_host = true,
        .purpose = ballot->operation,
        .sequence_number = votes->progress.votes,
    };
    enum status status = STATUS_OK;
    if (ballot->on_device)
        status = device->ops->download(device, ballot->values + ballot->host_count, ballot->on_device,
                                       (ballot->count - ballot->host_count) * sizeof(double), err);

    votes->progress.is_voting = true;
    if (status == STATUS_OK)
        status = collective_run(group->collective, &sum, err);
    if (status == STATUS_OK)
        pass(votes, ballot->values, ballot->count * sizeof(double));
    return status;
}

enum status vote_settle(struct votes *votes, const struct process_group *everyone,
                        const struct recovery_plan *plan, struct error *err)
{
    bool is_needed = false;
    for (size_t rank = 0; !plan->restores && rank < everyone->world_size; rank++)
        is_needed |= plan->members[rank].takes_tally;

    struct text received = {0};
    struct text *tally = everyone->rank == plan->furthest ? &votes->tally : &received;
    enum status status =
        is_needed ? process_group_broadcast(everyone, plan->furthest, tally, "the tally of a vote", err)
                  : STATUS_OK;
    if (status == STATUS_OK && is_needed && plan->members[everyone->rank].takes_tally)
        pass(votes, received.data, received.length);
    if (status == STATUS_OK)
        votes->progress.is_voting = false;
    text_free(&received);
    return status;
}

/* The jobs that have ended, in the store. Of each it keeps the last JobUpdate. Deciding thread only. */
#pragma once

#include "rpc/proto/scheduler.pb-c.h"
#include "scheduler/storage/store.h"

/* Replaces the job's submission and progress. */
enum status history_add(struct store *store, uint32_t id, const JobUpdate *update, struct error *err);

/* *out is NULL if there is no such job. Otherwise the caller calls message_free. */
enum status history_find(struct store *store, uint32_t id, JobUpdate **out, struct error *err);

/* Appends the jobs that the filter selects, newest first, and sets `ended_before`. `are_own` and the fields
 * about live jobs are ignored. */
enum status history_search(struct store *store, const JobFilter *filter, JobList *out, struct error *err);

/* How many in that state it selects, on all pages. */
enum status history_count(struct store *store, const JobFilter *filter, const char *state, int64_t *count,
                          struct error *err);

/* Reads the ids of the actors, or of the other jobs, before which that many have ended. */
enum status history_read_oldest(struct store *store, bool of_actors, int64_t newer, store_reader *read,
                                void *context, struct error *err);

/* A store_reader, whose context is the store: adds a row of version 1. */
enum status history_migrate(void *store, int64_t id, const ProtobufCBinaryData blobs[2], struct error *err);

/* For live jobs, as the search does it. */
bool filter_takes_name(const JobFilter *filter, const char *name);
bool filter_takes_state(const JobFilter *filter, const char *state);

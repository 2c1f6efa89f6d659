/* The fingerprint of a job of the built-in loop: its model, its data and their order, its optimizer and its
 * plugins. The names of the stored items are part of the checkpoint's format. */
#pragma once

#include "worker/elastic/fingerprint.h"
#include "worker/model/workload.h"

#define ADVICE_TO_TRAIN_ON "to train on, raise trainer.max_epochs or trainer.max_steps"

/* It reads all the data. The caller calls message_free. */
Fingerprint *job_fingerprint_make(const struct workload *workload);

/* Refuses a checkpoint of another model, or of other data unless the job asks for that. It also refuses one
 * from past the job's end, whose weights are not those that the job asks for. */
enum status job_fingerprint_check_checkpoint(const struct workload *workload, const Fingerprint *ours,
                                             const struct checkpoint *checkpoint, struct error *err);
bool job_fingerprint_has_same_data(const Fingerprint *ours, const TrainerState *stored);

/* For the scheduler to remember, in case no worker is left that does. The caller frees it. */
char *job_fingerprint_describe_data(const Fingerprint *ours);

/* `first` is what it remembers, or empty. */
enum status job_fingerprint_check_data(const JobSpec *job, const Fingerprint *ours, const char *first,
                                       struct error *err);

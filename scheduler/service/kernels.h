/* CPU kernels differ in their last bits, so an exact job keeps to nodes that have the same ones. */
#pragma once

#include "scheduler/state/job.h"

/* Gives such a job the label of the kernels that most of its nodes have. Any other is left alone. */
void submission_pin_kernels(const struct scheduler *scheduler, Submission *submission);

/* The files of weights that callbacks have saved, such as the best model, which checkpoints keep. */
#pragma once

#include "worker/actor/actor.h"
#include "worker/checkpoint/checkpoint.h"

/* On rank 0 of a job that goes on from `checkpoint`: puts them back into the results, where the callbacks
 * take them for granted. *has_any says whether it has such files. */
enum status saved_weights_resend(const struct checkpoint *checkpoint, struct actor *actor, bool *has_any,
                                 struct error *err);

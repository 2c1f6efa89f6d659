/* The arithmetic of own_loop.h: a model and two optimizers, which know nothing of the engine. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { MODEL_TENSORS = 7, MODEL_BATCHES = 6 /* in a step */, MODEL_ITEMS = 11 /* to evaluate */ };

extern const char *const model_names[MODEL_TENSORS];
extern const size_t model_sizes[MODEL_TENSORS];

float model_first_weight(size_t tensor, size_t element);

/* It depends on every parameter, so a stale one anywhere changes all that follows. */
uint64_t model_digest(float *const tensors[MODEL_TENSORS]);

/* One tensor has no gradient in the first steps. */
bool model_uses(size_t tensor, int64_t step);

/* These are multiples of a power of two, so that their sums are exact in any order. */
float model_gradient(uint64_t digest, int64_t step, size_t batch, size_t tensor, size_t element);
double model_score(uint64_t digest, size_t item);

/* One tensor's optimizer state. A zeroed one has not been needed yet. */
struct tensor_state {
    float *momentum;
    int64_t updates;
};

/* Neither may be repeated. */
void update_whole_tensor(float *weights, const float *gradient, size_t count, struct tensor_state *state);
void update_elements(float *weights, const float *gradient, float *momentum, size_t count);

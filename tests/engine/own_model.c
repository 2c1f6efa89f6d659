#include "tests/engine/own_model.h"

#include "base/memory.h"
#include "base/random.h"

#include <math.h>
#include <string.h>

const char *const model_names[MODEL_TENSORS] = {"embedding", "gain", "late", "scalar",
                                                "weight",    "bias", "head"};
const size_t model_sizes[MODEL_TENSORS] = {700, 3, 129, 1, 512, 32, 260};

static float small_number(uint64_t key, uint64_t position)
{
    return (float)((int)(random_bits(key, position) % 2048) - 1024) / 1024;
}

float model_first_weight(size_t tensor, size_t element)
{
    return small_number(tensor, element);
}

uint64_t model_digest(float *const tensors[MODEL_TENSORS])
{
    uint64_t digest = 0;
    for (size_t tensor = 0; tensor < MODEL_TENSORS; tensor++) {
        for (size_t i = 0; i < model_sizes[tensor]; i++) {
            uint32_t bits;
            memcpy(&bits, &tensors[tensor][i], sizeof bits);
            digest = random_bits(digest, bits);
        }
    }
    return digest;
}

bool model_uses(size_t tensor, int64_t step)
{
    return strcmp(model_names[tensor], "late") != 0 || step > 4;
}

float model_gradient(uint64_t digest, int64_t step, size_t batch, size_t tensor, size_t element)
{
    return small_number(digest + (uint64_t)step, (batch * MODEL_TENSORS + tensor) << 32 | element);
}

double model_score(uint64_t digest, size_t item)
{
    return small_number(~digest, item);
}

void update_whole_tensor(float *weights, const float *gradient, size_t count, struct tensor_state *state)
{
    if (!state->momentum)
        state->momentum = memory_new(count, sizeof *state->momentum);
    state->updates++;

    double squares = 1;
    for (size_t i = 0; i < count; i++) {
        state->momentum[i] = state->momentum[i] / 2 + gradient[i];
        squares += (double)state->momentum[i] * state->momentum[i];
    }
    for (size_t i = 0; i < count; i++)
        weights[i] -= (float)(state->momentum[i] / sqrt(squares * (double)state->updates));
}

void update_elements(float *weights, const float *gradient, float *momentum, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        momentum[i] = momentum[i] / 2 + gradient[i];
        weights[i] -= momentum[i] / 16;
    }
}

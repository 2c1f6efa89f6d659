/* Runs a trained model forward, in this process and in fp32. */
#pragma once

#include "worker/model/pass.h"

/* A zeroed one is closed. */
struct inference {
    struct layout layout;
    struct device *device;
    struct pass pass;
    struct score *score;
    struct text outputs;
};

/* Borrows the workload, which has weights. A pass gets at most `most_samples`. */
enum status inference_open(struct inference *inference, const struct workload *workload, size_t most_samples,
                           struct error *err);
void inference_close(struct inference *inference);

/* The means over all targets. */
enum status inference_score(struct inference *inference, const struct dataset *data, struct score *out,
                            struct error *err);

/* The outputs for the samples from `first`, as many as a pass takes. They last until the next call. */
enum status inference_predict(struct inference *inference, const struct dataset *data, size_t first,
                              troupe_matrix *out, struct error *err);

/* The same for the token that follows these, as one row. Only the last that fit the context count. */
enum status inference_continue(struct inference *inference, const int32_t *tokens, size_t count,
                               troupe_matrix *out, struct error *err);

/* A model plugin, and what its declare hook said. */
#pragma once

#include "base/string_list.h"
#include "plugins/loader/plugin.h"
#include "worker/data/format/element.h"
#include "worker/data/source.h"
#include "worker/zero/tensor_table.h"

#include <troupe/model.h>

struct tensor {
    char *name;
    size_t rank, shape[MAX_DIMENSIONS], count;
    troupe_start start;
    double scale;
    struct strings aliases;
    bool is_croppable;
    size_t block; /* from 1, or 0 if it comes before the first */
};

struct model_buffer {
    size_t columns;
    bool is_narrow;
};

struct model_file {
    char *name, *text;
};

/* A zeroed one is empty. */
struct model {
    struct plugin plugin;
    struct sample_format format;
    struct tensor *tensors;
    size_t tensor_count, parameter_count, block_count;
    struct tensor_entry *entries; /* the tensors again, as partitioning sees them */
    struct model_buffer *buffers;
    size_t buffer_count;
    bool has_narrow_buffers, is_cpu_only;
    struct strings ignored; /* globs */
    struct model_file *files;
    size_t file_count;
    char *config; /* the text of its config.json as it was declared, or NULL */
};

/* Runs the declare hook of `model->plugin`, which has been created. */
enum status model_declare(struct model *model, struct error *err);

static inline struct tensor_table model_tensor_table(const struct model *model)
{
    return (struct tensor_table){model->entries, model->tensor_count};
}

/* NULL if it has none of that name. */
const struct tensor *model_find(const struct model *model, const char *name);

/* Finds its index, or fails unless it has that many values. */
enum status model_find_sized(const struct model *model, const char *name, size_t count, size_t *index,
                             struct error *err);

/* The device memory that a pass needs for each of its samples, if narrow buffers have that type. */
size_t model_sample_bytes(const struct model *model, uint32_t narrow_type);

/* One row of a buffer, with no data. */
troupe_matrix model_buffer_row(const struct model *model, size_t buffer, uint32_t narrow_type);

void model_free(struct model *model);

#include "rpc/job/keys.h"

#include "base/memory.h"
#include "rpc/job/job.h"
#include "rpc/job/values.h"
#include "rpc/proto/message.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define FROM(low, high) .least = (low), .most = (high)
#define POSITIVE .bounds = {.least = 0, .most = INFINITY, .above = true}
#define NOT_NEGATIVE .bounds = {.least = 0, .most = INFINITY}

#define MAX_SAMPLES (INT64_C(1) << 30)

/* clang-format off */
const struct key job_keys[] = {
    {"version", &key_integer, "1", FROM(1, JOB_FORMAT_VERSION),
     .help = "The version of this format"},
    {"name", &key_name, NULL,
     .help = "Names the job and its default results folder; by default the file's name, or with -n the script's"},
    {"workers", &key_workers, "1", FROM(1, JOB_MAX_WORKERS),
     .help = "Worker processes; a range makes the job elastic"},
    {"resources.cpus", &key_integer, "1", FROM(1, 1024),
     .help = "Threads per worker"},
    {"resources.gpus", &key_gpus, "0", FROM(0, 64),
     .help = "GPUs per worker, of which a model takes one; a fraction shares one with other workers; "
             "if it is not set, `run` gives each worker one when there are enough"},
    {"resources.memory", &key_bytes, NULL,
     .help = "Memory per worker, which is reserved for it; a worker that uses more is killed"},
    {"placement", &key_choice, "pack", .choices = WORDS("pack", "spread", "strict_pack", "strict_spread"),
     .help = "As few nodes as possible or as many; the strict ones insist on one node, or on one each"},
    {"labels", &key_map, NULL,
     .help = "What a node must have been given with --label; the node of `run` has only troupe.kernels"},
    {"priority", &key_integer, "0", FROM(-1000000, 1000000),
     .help = "Higher runs first, and takes room from lower"},
    {"time_limit", &key_duration, NULL, .bounds = JOB_TIME_LIMITS,
     .help = "Running time after which the job is cancelled, with a checkpoint if it trains"},
    {"command", &key_words, NULL,
     .help = "A program and its arguments, to run in place of a model"},
    {"env", &key_map, NULL,
     .help = "Environment variables for the workers; ${NAME} in a value stands for the node's"},
    {"secrets", &key_words, NULL,
     .help = "Variables of yours that the workers get, and whose values are masked in all that they print"},
    {"requirements", &key_requirements, NULL,
     .help = "Python packages that each node installs for a command, over those that it has"},
    {"files", &key_paths, NULL,
     .help = "Further files and folders for `submit` to upload; for a command, in place of its whole folder"},
    {"device", &key_choice, "auto", .choices = WORDS("auto", "cpu", "cuda"),
     .help = "Where the model runs; auto is cuda for a worker with a GPU, and cuda implies one"},
    {"backend", &key_choice, "auto", .choices = WORDS("auto", "shm", "gloo", "nccl"),
     .help = "How workers exchange tensors; auto is nccl on GPUs, otherwise shm on one node"},
    {"model", &key_model, NULL, .required = true,
     .help = "A stock model or a path, with its options; weights is a safetensors file, or a folder, to start from"},

    {"data.train", &key_sources, NULL, .required = true,
     .help = "Samples to train on"},
    {"data.val", &key_sources, NULL,
     .help = "Samples to validate on, after each epoch"},
    {"data.shuffle", &key_boolean, "true",
     .help = "One permutation per epoch, from the seed and the epoch alone"},
    {"data.shard", &key_choice, "by_sample", .choices = WORDS("by_sample", "by_file"),
     .help = "Splits each batch among the workers, or gives each worker sources of its own"},
    {"data.normalize.mean", &key_number, "0", .bounds = {.least = -1e30, .most = 1e30},
     .help = "Subtracted from every input"},
    {"data.normalize.std", &key_number, "1", .bounds = {.least = 1e-30, .most = 1e30},
     .help = "Then divides every input"},
    {"data.table.ignore", &key_words, NULL,
     .help = "Columns that are no inputs"},
    {"data.table.numeric", &key_words, NULL,
     .help = "Columns that are inputs as numbers, even if they seem to number the rows"},
    {"data.table.categorical", &key_words, NULL,
     .help = "Columns that are inputs as categories, whatever they hold"},
    {"data.table.missing", &key_words, NULL,
     .help = "What marks a missing value, beside an empty cell; in place of NA, null and their like"},
    {"data.table.spellings", &key_choice, NULL, .choices = WORDS("merge", "keep"),
     .help = "Whether Cat and cat are one label or category, or two; if it is not set, such a pair is refused"},
    {"data.table.unseen_categories", &key_choice, NULL, .choices = WORDS("refuse", "ignore"),
     .help = "A category that training did not see is refused by default; ignore sets none of its column's inputs"},
    {"data.table.columns", &key_choice, NULL, .choices = WORDS("by_name", "by_position"),
     .help = "With by_position, weights that name no columns take those of data.train, in their order"},

    {"join.divide_by", &key_choice, "samples",
     .choices = WORDS("samples", "initial_world_size", "active_world_size"),
     .help = "With by_file, what a step's gradient is averaged over once some workers have run out"},
    {"join.throw_on_early_termination", &key_boolean, "false",
     .help = "With by_file, fail as soon as one worker runs out before the others"},

    {"optimizer.name", &key_choice, "sgd", .choices = WORDS("sgd", "adam", "adamw"),
     .help = "As in torch.optim"},
    {"optimizer.lr", &key_number, "0.001", NOT_NEGATIVE,
     .help = "The learning rate"},
    {"optimizer.betas", &key_pair, "[0.9, 0.999]", .bounds = {.least = 0, .most = 1, .below = true},
     .optimizers = WORDS("adam", "adamw"), .help = "Decay of the two moments"},
    {"optimizer.eps", &key_number, "1e-08", NOT_NEGATIVE, .optimizers = WORDS("adam", "adamw"),
     .help = "Added to the denominator"},
    {"optimizer.weight_decay", &key_number, "0", NOT_NEGATIVE,
     .help = "Decoupled for adamw, where the default is 0.01"},
    {"optimizer.momentum", &key_number, "0", NOT_NEGATIVE, .optimizers = WORDS("sgd"),
     .help = "The momentum factor"},
    {"optimizer.nesterov", &key_boolean, "false", .optimizers = WORDS("sgd"),
     .help = "Nesterov momentum"},
    {"optimizer.no_decay", &key_words, NULL,
     .help = "Globs of tensor names that get no weight decay; each must match some tensor"},

    {"schedule.name", &key_choice, "constant", .choices = WORDS("constant", "cosine", "linear"),
     .help = "As in transformers, over the job's total steps"},
    {"schedule.warmup_steps", &key_integer, "0", FROM(0, INT64_MAX),
     .help = "Steps over which the rate rises from 0"},

    {"trainer.max_epochs", &key_integer, NULL, FROM(1, INT32_MAX),
     .help = "Stop after this many epochs"},
    {"trainer.max_steps", &key_integer, NULL, FROM(1, INT64_MAX),
     .help = "Stop after this many steps; one of the two limits is required"},
    {"trainer.batch_size", &key_integer, NULL, .required = true, FROM(1, MAX_SAMPLES),
     .help = "Samples per step, over all workers"},
    {"trainer.micro_batch_size", &key_integer, NULL, FROM(1, MAX_SAMPLES),
     .help = "Most samples per forward pass; by default a worker's whole share"},
    {"trainer.zero_stage", &key_integer, "1", FROM(0, 3),
     .help = "Partitions nothing (0), the optimizer's state (1), gradients too (2), or parameters too (3)"},
    {"trainer.max_shard_size", &key_bytes, "4GiB",
     .help = "A model that is larger is saved as files of about this size, with an index"},
    {"trainer.precision", &key_choice, "fp32", .choices = WORDS("fp32", "bf16", "fp16"),
     .help = "Of the weights that passes read and of the traffic; fp16 scales the loss dynamically"},
    {"trainer.fused_kernels", &key_boolean, "false",
     .help = "On a GPU with a 16-bit precision, uses cuDNN's attention, 16-bit activations and fused layers"},
    {"trainer.clip_grad_norm", &key_number, NULL, POSITIVE,
     .help = "Scales the whole gradient down to this norm"},
    {"trainer.clip_grad_value", &key_number, NULL, POSITIVE,
     .help = "Then clamps each of its elements"},
    {"trainer.exact", &key_boolean, "false",
     .help = "The same weights, byte for byte, on any number of workers and after any failures"},
    {"trainer.seed", &key_integer, "0", FROM(0, INT64_MAX),
     .help = "For starting weights and shuffling"},
    {"trainer.log_every", &key_integer, "10", FROM(1, INT64_MAX),
     .help = "Steps between progress lines; every step has an event"},

    {"trainer.trace", &key_boolean, "false",
     .help = "Records every worker's phases in the results; --trace sets it, and writes them for Perfetto"},
    {"callbacks", &key_callbacks, NULL,
     .help = "Callbacks by name or by path, with their options"},
    {"checkpoint.every_steps", &key_integer, NULL, FROM(1, INT64_MAX),
     .help = "Steps between checkpoints; by default there is one after each epoch"},
    {"checkpoint.keep", &key_integer, "3", FROM(1, INT32_MAX),
     .help = "How many of the newest are kept"},
    {"checkpoint.dir", &key_path, NULL,
     .help = "Where they go, in place of the results folder's checkpoints/"},
    {"checkpoint.resume_on_other_data", &key_boolean, "false",
     .help = "Lets --resume go on although data.train has changed"},
    {"recovery.mirrors", &key_integer, "0", FROM(0, JOB_MAX_WORKERS),
     .help = "Spare copies of each optimizer shard; the default is 1 for an elastic job, "
             "and for a program that attaches"},
    {"recovery.max_restarts", &key_integer, "3", FROM(0, INT32_MAX),
     .help = "Failures in a row that get no further than the furthest step; "
             "a command's default is 0 until it attaches"},
    {"recovery.timeout", &key_duration, "10s", .bounds = {.least = 100, .most = 86400e3},
     .help = "Silence after which a worker is dead; a slow step is not silence"},
    {"recovery.stop_timeout", &key_duration, "30s", .bounds = {.least = 100, .most = 86400e3},
     .help = "Time that a command has to stop, and that training may go without progress as it stops"},
    {"recovery.stall_timeout", &key_duration, "5m", .bounds = {.least = 100, .most = 365 * 86400e3},
     .help = "Time after which a worker that is idle, while others wait for it, is replaced"},
    {"recovery.straggler_ratio", &key_number, NULL, .bounds = {.least = 1, .most = INFINITY, .above = true},
     .help = "Replaces a worker that stays this many times as slow as the others; by default none is"},
};
/* clang-format on */

const size_t job_key_count = COUNT_OF(job_keys);

static struct field field_of(ProtobufCMessage *message, const ProtobufCFieldDescriptor *field)
{
    char *base = (char *)message;
    if (field->label == PROTOBUF_C_LABEL_REPEATED)
        return (struct field){base + field->offset, (void *)(base + field->quantifier_offset),
                              sizeof(void *)};

    bool is_pointer = field->type == PROTOBUF_C_TYPE_STRING || field->type == PROTOBUF_C_TYPE_MESSAGE;
    return (struct field){base + field->offset, .size = field->type == PROTOBUF_C_TYPE_BOOL
                                                            ? sizeof(protobuf_c_boolean)
                                                        : is_pointer ? sizeof(void *)
                                                                     : sizeof(int64_t)};
}

struct field key_field(const struct key *key, ProtobufCMessage *job)
{
    ProtobufCMessage *message = job;
    for (const char *part = key->name;;) {
        size_t length = strcspn(part, ".");
        char *name = string_format("%.*s", (int)length, part);
        const ProtobufCFieldDescriptor *field =
            protobuf_c_message_descriptor_get_field_by_name(message->descriptor, name);
        free(name);
        assert(field);

        if (part[length] == '\0')
            return field_of(message, field);

        ProtobufCMessage **inner = field_of(message, field).value;
        if (!*inner)
            *inner = message_create(field->descriptor);
        message = *inner;
        part += length + 1;
    }
}

bool key_is_for_models(const struct key *key)
{
    static const char *const prefixes[] = {"backend",     "model",           "data.",    "join.",
                                           "optimizer.",  "schedule.",       "trainer.", "callbacks",
                                           "checkpoint.", "recovery.mirrors"};
    for (size_t i = 0; i < COUNT_OF(prefixes); i++)
        if (strncmp(key->name, prefixes[i], strlen(prefixes[i])) == 0)
            return true;
    return false;
}

bool key_is_replaced_by_command(const struct key *key)
{
    return strcmp(key->name, "model") == 0 || key->type == &key_sources ||
           strstr(key->name, "data.normalize") || strstr(key->name, "data.table");
}

bool key_applies(const struct key *key, const char *optimizer)
{
    for (const char *const *name = key->optimizers; name && *name; name++)
        if (strcmp(*name, optimizer) == 0)
            return true;
    return !key->optimizers;
}

#include "cli/run_checks.h"

#include "base/machine.h"
#include "cli/local.h"

#include <stdlib.h>
#include <string.h>

/* Fails now, rather than by the kernel's OOM killer a minute from now. A GPU reports its own lack of memory
 * at once. */
static enum status check_memory(const struct preflight *checked, size_t nodes, struct error *err)
{
    size_t each = memory_total(checked->memory),
           workers = ((size_t)checked->job->workers->max + nodes - 1) / nodes;
    if (strcmp(checked->job->device, "cuda") == 0 || each <= machine_memory() / workers)
        return STATUS_OK;
    return error_set(err, STATUS_INVALID,
                     "%zu workers need %s each, and this machine has %s; "
                     "a smaller model, a higher trainer.zero_stage or trainer.micro_batch_size would help",
                     workers, format_bytes(each).string, format_bytes(machine_memory()).string);
}

/* This machine has only the label that every node has. */
static enum status check_placement(const JobSpec *job, size_t nodes, struct error *err)
{
    if (strcmp(job->placement, "strict_spread") == 0 && (size_t)job->workers->max > nodes)
        return error_set(err, STATUS_INVALID,
                         "placement: strict_spread needs a node for each worker, and `run` has %s; "
                         "submit the job, or drop the key with --set placement=",
                         nodes == 1 ? "one" : "too few");

    char *ours = local_kernels_label();
    enum status status = STATUS_OK;
    for (size_t i = 0; status == STATUS_OK && i < job->n_labels; i++)
        if (strcmp(job->labels[i], ours) != 0)
            status = error_set(
                err, STATUS_INVALID,
                "labels: the job needs %s, and this machine has only %s, whose first part follows "
                "TROUPE_KERNELS; submit the job, or change its labels, or drop them with --set labels=",
                format_quoted(job->labels[i]).string, ours);
    free(ours);
    return status;
}

enum status run_check_nodes(const struct preflight *checked, size_t nodes, struct error *err)
{
    enum status status = check_placement(checked->job, nodes, err);
    return status == STATUS_OK ? check_memory(checked, nodes, err) : status;
}

#include "scheduler/service/kernels.h"

#include "rpc/job/job.h"
#include "rpc/proto/message.h"
#include "scheduler/state/node.h"

#include <string.h>

/* NULL if the job cannot run on that node. */
static const char *kernels_of(const struct scheduler *scheduler, uint32_t node, const JobSpec *spec)
{
    const NodeHello *hello = scheduler->nodes[node].hello;
    const struct strings labels = {hello->labels, hello->n_labels};
    for (size_t i = 0; i < spec->n_labels; i++)
        if (!strings_have(&labels, spec->labels[i]))
            return NULL;
    for (size_t i = 0; scheduler->core.nodes[node].state != NODE_LOST && i < labels.count; i++)
        if (strncmp(labels.items[i], JOB_KERNELS_LABEL "=", strlen(JOB_KERNELS_LABEL) + 1) == 0)
            return labels.items[i];
    return NULL;
}

/* A Boyer-Moore vote picks those of the majority, if there is one. */
void submission_pin_kernels(const struct scheduler *scheduler, Submission *submission)
{
    JobSpec *spec = submission->spec;
    if (submission->kind != JOB_KIND__TRAINING || !spec->trainer->exact || spec->resources->gpus > 0)
        return;

    const char *leader = NULL;
    size_t lead = 0;
    for (uint32_t node = 0; node < scheduler->core.node_count; node++) {
        const char *kernels = kernels_of(scheduler, node, spec);
        if (kernels && lead == 0)
            leader = kernels;
        if (kernels)
            lead = strcmp(kernels, leader) == 0 ? lead + 1 : lead - 1;
    }
    if (leader && !strings_have(&(struct strings){spec->labels, spec->n_labels}, leader))
        *MESSAGE_APPEND(spec, labels) = string_copy(leader);
}

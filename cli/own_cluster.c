/* `troupe _cluster`: the cluster that a Python program starts for its actors and tasks. This process is its
 * scheduler, and the parent of its one node agent. Both keep their files in a temporary folder, which goes
 * when they do. The path of the cluster file is printed once the scheduler listens. */
#include "base/file.h"
#include "base/folder.h"
#include "base/memory.h"
#include "base/process.h"
#include "cli/command.h"
#include "rpc/client/cluster_file.h"
#include "scheduler/scheduler.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>

struct own_cluster {
    const struct arguments *arguments;
    char *folder;
};

static void add_flag(struct strings *words, enum flag flag, const char *value)
{
    if (value)
        strings_add(words, string_format("%s=%s", flags[flag].name, value));
}

static enum status start_node(void *context, const struct contact *contact,
                              const struct credentials *credentials, struct error *err)
{
    (void)credentials;
    const struct own_cluster *cluster = context;
    char *file = path_join(cluster->folder, CLUSTER_FILE_NAME), *work = path_join(cluster->folder, "node");
    struct strings words = {0};
    strings_add(&words, path_of_program());
    strings_add(&words, string_copy(command_node.name));
    strings_add(&words, string_copy(flags[FLAG_NO_ISOLATION].name));
    add_flag(&words, FLAG_NAME, "local");
    add_flag(&words, FLAG_CLUSTER, file);
    add_flag(&words, FLAG_WORK, work);
    add_flag(&words, FLAG_CPUS, cluster->arguments->values[FLAG_CPUS]);
    add_flag(&words, FLAG_GPUS, cluster->arguments->values[FLAG_GPUS]);
    strings_add(&words, NULL);

    struct launch node = {(const char *const *)words.items, (const char *const[]){NULL},
                          .output = STDERR_FILENO, .errors = STDERR_FILENO, .orphan_signal = SIGKILL};
    enum status status = cluster_file_write(file, contact, err);
    if (status == STATUS_OK)
        status = process_launch(&node, &(pid_t){0}, err);
    if (status == STATUS_OK) {
        printf("%s\n", file);
        fflush(stdout);
    }
    strings_free(&words);
    free(work);
    free(file);
    return status;
}

static enum status serve(const struct arguments *arguments, struct error *err)
{
    int64_t program = 0;
    enum status status = argument_integer("PID", arguments->operands[0], 1, INT32_MAX, &program, err);
    if (status != STATUS_OK)
        return status;

    struct own_cluster cluster = {arguments, path_join(arguments->operands[1], "troupe-XXXXXX")};
    if (mkdtemp(cluster.folder)) {
        setenv(OWN_CLUSTER_VARIABLE, "1", true);
        prctl(PR_SET_CHILD_SUBREAPER, 1);
        status = scheduler_serve(&(struct scheduler_settings){cluster.folder, "127.0.0.1",
                                                              .advertised_host = "127.0.0.1",
                                                              .program = (pid_t)program, .opened = start_node,
                                                              .context = &cluster},
                                 err);
        process_kill_descendants();
        path_remove(cluster.folder);
    } else {
        status = error_set_errno(err, STATUS_FAILED, "make a folder in %s", arguments->operands[1]);
    }
    free(cluster.folder);
    return status;
}

const struct command command_own_cluster = {.name = "_cluster",
                                            .usage = "[--cpus N] [--gpus LIST] PID TMPDIR",
                                            .details = INTERNAL_DETAILS,
                                            .flags = TAKES(CPUS) | TAKES(GPUS),
                                            .operand_count = 2,
                                            .run = serve};

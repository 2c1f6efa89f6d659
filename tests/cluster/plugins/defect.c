/* A callback that gives a machine a defect, and paces the job. Before each step it reads the file `defect` in
 * the folder TROUPE_TEST_MACHINE, if that is there:
 *
 *     missing   the hook fails, as if a file were       hang   one worker takes the file, and sleeps for ever
 *     device    it fails, as if a GPU had               spin   one takes it, and computes for ever
 *     crash     the worker is killed                    save   one takes it, and writes until `saved` is
 * there slow      the step takes ten times as long
 *
 * Rank 0 also keeps the step in the file `step` there, for a test to read while the scheduler is away. */
#include <troupe/callback.h>

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct defect {
    int machine; /* the folder, or -1 */
    useconds_t pace_us;
    int64_t metrics; /* that each step logs */
};

static troupe_status create(void **self, troupe_options *options)
{
    struct defect *defect = *self = malloc(sizeof *defect);
    if (!defect)
        return troupe_fail(options, "out of memory");

    const char *machine = getenv("TROUPE_TEST_MACHINE");
    *defect = (struct defect){
        .machine = machine ? open(machine, O_RDONLY | O_DIRECTORY | O_CLOEXEC) : -1,
        .pace_us = (useconds_t)troupe_option_integer(options, "pace_us", 5000, 0, 1000000),
        .metrics = troupe_option_integer(options, "metrics", 0, 0, 1000),
    };
    return TROUPE_OK;
}

static troupe_status destroy(void *self)
{
    free(self);
    return TROUPE_OK;
}

static void write_step(const struct defect *defect, int64_t step)
{
    int fd = openat(defect->machine, "step", O_WRONLY | O_CREAT, 0600);
    if (fd >= 0) {
        dprintf(fd, "%20lld", (long long)step);
        close(fd);
    }
}

__attribute__((noinline)) static void wait_for_a_lock(void)
{
    for (;;)
        pause();
}

static void save_slowly(const struct defect *defect)
{
    static const char block[16 << 10];
    int fd = openat(defect->machine, "model", O_WRONLY | O_CREAT, 0600);
    while (faccessat(defect->machine, "saved", F_OK, 0) != 0 && pwrite(fd, block, sizeof block, 0) > 0)
        usleep(20000);
    close(fd);
}

static void take_once(const struct defect *defect, const char *kind)
{
    if (unlinkat(defect->machine, "defect", 0) != 0)
        return;
    if (strcmp(kind, "hang") == 0)
        wait_for_a_lock();
    else if (strcmp(kind, "save") == 0)
        save_slowly(defect);
    for (volatile bool spins = strcmp(kind, "spin") == 0; spins;)
        continue;
}

static troupe_status start_batch(void *self, troupe_trainer *trainer)
{
    const struct defect *defect = self;
    char kind[16] = "", name[48];
    int fd = openat(defect->machine, "defect", O_RDONLY);
    bool has_defect = fd >= 0 && read(fd, kind, sizeof kind - 1) > 0;
    if (fd >= 0)
        close(fd);

    if (strcmp(kind, "missing") == 0)
        return troupe_fail(trainer, "open sample %d: No such file or directory", (int)troupe_step(trainer));
    if (strcmp(kind, "device") == 0)
        return troupe_fail(trainer, "CUDA error: uncorrectable ECC error encountered");
    if (strcmp(kind, "crash") == 0)
        raise(SIGKILL);
    if (has_defect && strcmp(kind, "slow") != 0)
        take_once(defect, kind);

    usleep(strcmp(kind, "slow") == 0 ? 10 * defect->pace_us : defect->pace_us);
    if (troupe_rank(trainer) == 0)
        write_step(defect, troupe_step(trainer));
    for (int i = 0; i < defect->metrics; i++) {
        snprintf(name, sizeof name, "grad_norm/layers.%d.weight", i);
        troupe_log(trainer, name, i);
    }
    return TROUPE_OK;
}

TROUPE_CALLBACK("defect", TROUPE_HOOK(create, create), TROUPE_HOOK(destroy, destroy),
                TROUPE_HOOK(on_train_batch_start, start_batch));

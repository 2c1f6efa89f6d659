/* A scheduler is killed at each system call of storing and committing a checkpoint, and the next carries on.
 */
#include "tests/unit/unit.h"

#include "base/file.h"
#include "rpc/job/manifest.h"
#include "rpc/job/outputs.h"
#include "rpc/proto/message.h"
#include "scheduler/storage/checkpoints.h"

#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/wait.h>
#include <unistd.h>
#include <xxhash.h>

#define SHARD "shard-0.safetensors"
#define BEST "best.safetensors" /* a callback has saved it, and it holds its own name */

/* A checkpoint of one worker and one file. */
struct taken {
    int64_t step;
    uint64_t generation;
    const char *shard;
};

/* The second has its shard stored before the newest, and its report only afterwards. */
static const struct taken previous = {2, 1, "step 2"}, overtaken = {3, 2, "step 3"},
                          newest = {4, 2, "step 4"};

/* What the job has already under the newest's name, as when it has gone back to an earlier checkpoint. */
struct replaced {
    const char *shard;    /* as it was committed; NULL if there is nothing */
    const char *damaged;  /* one of its files, or NULL */
    const char *contents; /* of that file now; NULL if it is lost */
};

/* The linker sends troupe's calls here. A kill loses nothing that a sync would have saved. */
__typeof__(fsync) __wrap_fsync;
__typeof__(renameat2) __real_renameat2, __wrap_renameat2;
static bool is_on_nfs;

int __wrap_fsync(int fd)
{
    (void)fd;
    return 0;
}

int __wrap_renameat2(int from_folder, const char *from, int to_folder, const char *to, unsigned flags)
{
    errno = EINVAL;
    return is_on_nfs ? -1 : __real_renameat2(from_folder, from, to_folder, to, flags);
}

static enum status take_file(const struct checkpoint_dir *job, const char *name, const char *contents,
                             struct error *err)
{
    FileChunk chunk = FILE_CHUNK__INIT;
    chunk.name = (char *)name;
    chunk.data = (ProtobufCBinaryData){strlen(contents), (uint8_t *)contents};
    chunk.last = chunk.is_kept_in_checkpoints = true;
    return checkpoints_write_chunk(job, 1, &chunk, err);
}

static enum status take_shard(const struct checkpoint_dir *job, const struct taken *taken, struct error *err)
{
    char *draft = output_checkpoint_draft(OUTPUT_CHECKPOINTS, taken->step, taken->generation);
    char *name = path_join(draft, SHARD);
    enum status status = take_file(job, name, taken->shard, err);
    free(name);
    free(draft);
    return status;
}

static enum status take_part(const struct checkpoint_dir *job, const struct taken *taken, struct error *err)
{
    StoredFile file = STORED_FILE__INIT;
    file.name = SHARD;
    file.bytes = strlen(taken->shard);
    file.checksum = XXH3_64bits(taken->shard, file.bytes);
    CheckpointPart part = CHECKPOINT_PART__INIT, *committed;
    part.step = taken->step;
    part.generation = taken->generation;
    part.parts = 1;
    part.n_files = 1;
    part.files = (StoredFile *[]){&file};

    enum status status = checkpoints_add_part(job, &part, -1, &committed, err);
    if (committed)
        status = checkpoints_mark_recorded(job, committed, err);
    message_free(committed);
    return status;
}

static void store(const struct checkpoint_dir *job, const struct taken *taken, bool sends_shard)
{
    struct error err;
    if ((sends_shard && take_shard(job, taken, &err) != STATUS_OK) ||
        take_part(job, taken, &err) != STATUS_OK)
        fail_msg("%s", err.message);
}

static bool holds(const char *folder, const char *name, const char *contents)
{
    char *path = path_join(folder, name), found[32] = "";
    file_read_at(path, 0, found, sizeof found - 1);
    free(path);
    return strcmp(found, contents) == 0;
}

/* Whether the job could resume from it. */
static bool has_checkpoint(const struct checkpoint_dir *job, const struct taken *taken)
{
    char *folder = checkpoints_folder(job), *path = output_checkpoint(folder, taken->step);
    CheckpointPart *listed;
    bool is_good = manifest_read(path, &listed, &(struct error){0}) == STATUS_OK && listed->n_files == 1 &&
                   listed->files[0]->checksum == XXH3_64bits(taken->shard, strlen(taken->shard)) &&
                   holds(path, SHARD, taken->shard) && holds(path, OUTPUT_SAVED_WEIGHTS "/" BEST, BEST);
    message_free(listed);
    free(path);
    free(folder);
    return is_good;
}

static void lay_out(const struct checkpoint_dir *job, const struct replaced *replaced)
{
    path_remove(job->results);
    assert_int_equal(take_file(job, BEST, BEST, &(struct error){0}), STATUS_OK);
    job->submission->spec->checkpoint->keep = 2;
    store(job, &previous, true);
    if (replaced->shard)
        store(job, &(struct taken){newest.step, previous.generation, replaced->shard}, true);
    job->submission->spec->checkpoint->keep = 1;
    if (!replaced->damaged)
        return;

    char *path = string_format("%s/" OUTPUT_CHECKPOINTS "/step-4/%s", job->results, replaced->damaged);
    assert_int_equal(unlink(path), 0);
    if (replaced->contents)
        assert_int_equal(
            file_create(path, replaced->contents, strlen(replaced->contents), false, &(struct error){0}),
            STATUS_OK);
    free(path);
}

/* The child's part. It stops itself at first, for the tracer. */
__attribute__((noreturn)) static void store_traced(const struct checkpoint_dir *job, bool *has_shard)
{
    struct error err;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    signal(SIGSEGV, SIG_DFL); /* cmocka would catch it */
    if (ptrace(PTRACE_TRACEME, 0, NULL, NULL) != 0)
        _exit(1);
    raise(SIGSTOP);
    *has_shard = take_shard(job, &newest, &err) == STATUS_OK;
    _exit(!*has_shard || take_part(job, &newest, &err) != STATUS_OK);
}

/* A child stores the newest, and is killed after that many system calls. Returns false if it needed fewer.
 * `has_shard` is in shared memory. */
static bool store_until_killed(const struct checkpoint_dir *job, size_t calls, bool *has_shard)
{
    *has_shard = false;
    pid_t child = fork();
    if (child == 0)
        store_traced(job, has_shard);

    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    if (!WIFSTOPPED(status))
        skip(); /* this machine forbids ptrace */

    /* It stops on entering each call, on leaving it, and for a signal, which is passed on. */
    intptr_t pending = 0;
    for (size_t stops = 0; WIFSTOPPED(status) && stops < 2 * calls; stops += pending == 0) {
        assert_int_equal(ptrace(PTRACE_SYSCALL, child, NULL, pending), 0);
        assert_int_equal(waitpid(child, &status, 0), child);
        pending = WSTOPSIG(status) == SIGTRAP ? 0 : WSTOPSIG(status);
    }
    if (!WIFSTOPPED(status)) {
        assert_int_equal(status, 0);
        return false;
    }
    kill(child, SIGKILL);
    assert_int_equal(waitpid(child, &status, 0), child);
    return true;
}

/* A worker repeats only what was not acknowledged, and a node that returns a part repeats all of it. */
static void kill_at_each_call(const struct checkpoint_dir *job, const struct replaced *replaced,
                              bool repeats_all)
{
    bool *has_shard = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    char *folder = checkpoints_folder(job);
    size_t calls = 0;
    for (bool was_killed = true; was_killed; calls++) {
        lay_out(job, replaced);
        assert_int_equal(take_shard(job, &overtaken, &(struct error){0}), STATUS_OK);
        was_killed = store_until_killed(job, calls, has_shard);
        assert_true(has_checkpoint(job, &previous) || has_checkpoint(job, &newest));

        store(job, &overtaken, false);
        store(job, &newest, repeats_all || !*has_shard);
        checkpoints_finish(job);
        if (!has_checkpoint(job, &newest) || folder_count(folder, "*") != 1)
            fail_msg("after a kill at call %zu, the newest is not whole, or not alone", calls);
    }
    assert_true(calls > 20);
    free(folder);
    munmap(has_shard, 1);
}

static void assert_survives_any_kill(const struct checkpoint_dir *job, struct replaced replaced)
{
    kill_at_each_call(job, &replaced, false);
    const char *is_all = getenv("TROUPE_TEST_ALL");
    if (!is_all || !*is_all)
        return;

    kill_at_each_call(job, &replaced, true);
    is_on_nfs = true;
    kill_at_each_call(job, &replaced, false);
    kill_at_each_call(job, &replaced, true);
    is_on_nfs = false;
}

TEST(a_new_checkpoint_is_committed)
{
    assert_survives_any_kill(*state, (struct replaced){0});
}

TEST(another_of_its_step_is_replaced)
{
    assert_survives_any_kill(*state, (struct replaced){.shard = "others"});
}

TEST(one_whose_manifest_is_lost_or_empty_is_replaced)
{
    assert_survives_any_kill(*state, (struct replaced){"others", OUTPUT_MANIFEST, NULL});
    assert_survives_any_kill(*state, (struct replaced){"others", OUTPUT_MANIFEST, ""});
}

TEST(one_with_the_same_manifest_and_a_damaged_file_is_replaced)
{
    assert_survives_any_kill(*state, (struct replaced){newest.shard, SHARD, "stop 4"});
    assert_survives_any_kill(*state, (struct replaced){newest.shard, OUTPUT_SAVED_WEIGHTS "/" BEST, ""});
}

TEST(a_damaged_one_does_not_stand_in_for_a_lost_draft)
{
    struct error err;
    lay_out(*state, &(struct replaced){newest.shard, SHARD, "stop 4"});
    assert_int_equal(take_part(*state, &newest, &err), STATUS_FAILED);
    assert_contains(err.message, "the checkpoint of step 4 is not whole: read ");
    assert_true(has_checkpoint(*state, &previous));
}

TEST(a_draft_replaces_another_only_if_its_last_byte_is_right)
{
    enum { BYTES = 2500000 };
    struct error err;
    char *shard = memset(memory_new(BYTES + 1, 1), 'a', BYTES);
    struct taken large = {newest.step, newest.generation, shard};
    lay_out(*state, &(struct replaced){.shard = "others"});
    assert_int_equal(take_shard(*state, &large, &err), STATUS_OK);

    shard[BYTES - 1] = 'b';
    assert_int_equal(take_part(*state, &large, &err), STATUS_FAILED);
    assert_contains(err.message, SHARD " does not hold what was written");
    store(*state, &large, true);
    free(shard);
}

int main(void)
{
    cpu_set_t one = {0}; /* tracing takes a third of the time if the child shares our core */
    CPU_SET(sched_getcpu(), &one);
    sched_setaffinity(0, sizeof one, &one);

    CheckpointSpec checkpoint = CHECKPOINT_SPEC__INIT;
    JobSpec spec = JOB_SPEC__INIT;
    spec.checkpoint = &checkpoint;
    Submission submission = SUBMISSION__INIT;
    submission.kind = JOB_KIND__TRAINING;
    submission.spec = &spec;
    char *results = path_join(path_temporary(), "troupe-test-XXXXXX");
    struct checkpoint_dir job = {&submission, memory_require(mkdtemp(results))};

    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(a_new_checkpoint_is_committed, &job),
        cmocka_unit_test_prestate(another_of_its_step_is_replaced, &job),
        cmocka_unit_test_prestate(one_whose_manifest_is_lost_or_empty_is_replaced, &job),
        cmocka_unit_test_prestate(one_with_the_same_manifest_and_a_damaged_file_is_replaced, &job),
        cmocka_unit_test_prestate(a_damaged_one_does_not_stand_in_for_a_lost_draft, &job),
        cmocka_unit_test_prestate(a_draft_replaces_another_only_if_its_last_byte_is_right, &job),
    };
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    path_remove(results);
    free(results);
    return failures;
}

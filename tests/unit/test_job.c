#include "tests/unit/unit.h"

#include "rpc/job/document.h"
#include "rpc/job/job.h"
#include "rpc/proto/message.h"
#include "tests/fuzz/properties.h"

#define GOOD \
    "model: {plugin: mlp, sizes: [4, 2]}\n" \
    "data:\n" \
    "  train: {x: x.npy, y: /data/y.npy}\n" \
    "trainer: {max_epochs: 3, batch_size: 8}\n"

struct parsed {
    JobSpec *job;
    struct diagnostics diagnostics;
};

static struct parsed parse(const char *yaml, const char *setting)
{
    struct parsed parsed = {0};
    parsed.job = job_parse(
        &(struct job_text){"/jobs/a.yaml", yaml, strlen(yaml), &setting, setting != NULL, NULL, NULL},
        &parsed.diagnostics);
    return parsed;
}

static void parsed_free(struct parsed *parsed)
{
    message_free(parsed->job);
    diagnostics_free(&parsed->diagnostics);
}

/* Expects one error and no more. */
static void assert_error(const char *yaml, const char *setting, const char *part)
{
    struct parsed parsed = parse(yaml, setting);
    assert_contains(text_string(&parsed.diagnostics.lines), part);
    assert_null(strchr(text_string(&parsed.diagnostics.lines), '\n'));
    parsed_free(&parsed);
}

TEST(defaults_are_filled_in_and_paths_made_absolute)
{
    struct parsed parsed = parse(GOOD "optimizer: {name: AdamW}\n", NULL);
    const JobSpec *job = parsed.job;
    assert_int_equal(parsed.diagnostics.count, 0);
    assert_string_equal(job->name, "a");
    assert_string_equal(job->optimizer->name, "adamw");
    assert_true(job->optimizer->weight_decay == 0.01 && job->optimizer->betas[1] == 0.999);
    assert_true(job->workers->max == 1 && job->trainer->zero_stage == 1 && job->data->shuffle);
    assert_int_equal(job->recovery->timeout, 10000);
    assert_string_equal(job->data->train[0]->x, "/jobs/x.npy");
    assert_string_equal(job->data->train[0]->y, "/data/y.npy");
    parsed_free(&parsed);
}

TEST(every_error_is_listed_with_its_line)
{
    struct parsed parsed = parse(GOOD "wrokers: 2\noptimizer:\n  lr: -1\n  name: lion\n", NULL);
    const char *lines = text_string(&parsed.diagnostics.lines);
    assert_int_equal(parsed.diagnostics.count, 3);
    assert_contains(lines, "/jobs/a.yaml:5: wrokers: unknown key; did you mean 'workers'?");
    assert_contains(lines, "/jobs/a.yaml:7: optimizer.lr: expected a number of at least 0, found '-1'");
    assert_contains(lines,
                    "/jobs/a.yaml:8: optimizer.name: 'lion' is not allowed (allowed: sgd, adam, adamw)");
    parsed_free(&parsed);
}

TEST(one_mistake_is_one_error)
{
    assert_error(GOOD "workers: 2\nworkers: 3\n", NULL,
                 ":6: workers: repeated key; it is first set on line 5");
    assert_error(GOOD "optimizer: adam\n", NULL, ":5: optimizer: expected a map of keys");
    assert_error(GOOD "optimizer: {name: adam, momentum: 0.9}\n", NULL,
                 "optimizer.momentum: is not a setting of adam");
    assert_error(GOOD "optimizer: {name: adma, betas: [0.1, 0.2]}\n", NULL, "did you mean 'adam'?");
    assert_error(GOOD "optimizer: {nesterov: true}\n", NULL, "needs optimizer.momentum above 0");
    assert_error(GOOD "optimizer: {nesterov: true, momentum: x}\n", NULL, "optimizer.momentum: expected");
    assert_error(GOOD "optimizer: {name: adam, betas: [0.9, 1]}\n", NULL, "below 1");
    assert_error(GOOD "seed: 3\n", NULL, "did you mean 'trainer.seed'?");
    assert_error(GOOD "trainer.seed: 3\n", NULL, "write 'trainer.seed' as nested keys");
    assert_error(GOOD "callbacks: [{every: 2}]\n", NULL, "callbacks.0.plugin: is required");
    assert_error(GOOD, "trainer=7", "--set: trainer: expected a map");
    assert_error(GOOD,
                 "trainer.max_epochs=", "trainer.max_epochs: is required, unless trainer.max_steps is set");
    assert_error(GOOD, "trainer.max_epochs=0", "--set: trainer.max_epochs: expected a whole number from 1");
    assert_error(GOOD, "data.train={x: a}", "data.train: needs y");
    assert_error(GOOD, "data.train=[]", "needs at least one source");
    assert_error(GOOD, "workers", "expected KEY=VALUE");
    assert_error(GOOD, "workers=[1", "--set: workers: not valid YAML");
    assert_error(GOOD, "model.sizes.7=1", "there is no '7' in a list");
    assert_error(GOOD "device: cuda\n", "resources.gpus=0", "resources.gpus: must be 1 with device: cuda");
    assert_error(GOOD "device: cpu\n", "backend=nccl", "backend: nccl needs device: cuda");
    assert_error(GOOD, "version=2", "version: expected");
    assert_error(GOOD, "workers={min: 3, max: 2}", "workers: min is 3, which is above max, 2");
    assert_error(GOOD, "workers={max: 2}", "a range needs both min and max");
    assert_error(GOOD, "workers={min: 0, max: 2}", "workers.min: expected a whole number from 1");
    assert_error(GOOD, "trainer.exact=true", "trainer.exact: needs trainer.micro_batch_size");
    assert_error(GOOD, "labels=[a]", "labels: expected a map");
    assert_error(GOOD, "resources.gpus=2", "must be 0 or 1 for a model");
    assert_error(GOOD "workers: 2\nbackend: shm\n", "placement=spread", "shm needs all workers on one node");
    assert_error("command: [ls]\n", "model={plugin: mlp}",
                 "model: is for a model, and this job runs a command");
    assert_error("command: python a.py\n", NULL, "command: expected a list");
    assert_error("command: []\n", NULL, "command: needs a program");
}

TEST(a_source_has_one_form)
{
    assert_error(GOOD, "data.val={text: a.txt, x: b}", "has both x and text");
    assert_error(GOOD, "data.val={csv: a.csv}", "needs label, the name of the column");
    assert_error(GOOD, "data.val={token: a.bin}", "did you mean 'tokens'?");
    assert_error(GOOD, "data.val={}", "expected {x, y}, {csv, label}, {text} or {tokens}");
    assert_error(GOOD, "trainer.precision=16", "bf16");
}

TEST(broken_yaml_is_named_by_line)
{
    assert_error(GOOD "schedule:\n\tname: cosine\n", NULL, ":6: not valid YAML");
    assert_error(GOOD "schedule:\n\tname: cosine\n", NULL, "not tabs");
    assert_error(GOOD "# caf\xE9 noir\n", NULL, ":5: not valid YAML");
    assert_error(GOOD "---\nworkers: 2\n", NULL, ":6: a second YAML document");
    assert_error(GOOD "optimizer: {no_decay: [*bias]}\n", NULL, "quote a value that begins with *");
    assert_error("- a\n- b\n", NULL, ":1: expected a map of keys, found a list");
}

TEST(a_tag_is_obeyed_or_refused)
{
    struct parsed parsed = parse(GOOD "name: !!str null\nworkers: !!int '2'\nschedule: !!null ''\n"
                                      "optimizer: !!map {name: adam, betas: !!python/tuple [0.5, 0.25]}\n",
                                 NULL);
    assert_int_equal(parsed.diagnostics.count, 0);
    assert_string_equal(parsed.job->name, "null");
    assert_true(parsed.job->workers->max == 2 && parsed.job->optimizer->betas[1] == 0.25);
    parsed_free(&parsed);

    assert_error(GOOD "env: {A: !ENV '${B}'}\n", NULL, ":5: the YAML tag !ENV is not supported");
    assert_error(GOOD "optimizer: !include other.yaml\n", NULL, "tag !include");
    assert_error(GOOD "files: !join [a, b]\n", NULL, "tag !join");
    assert_error(GOOD "env: !!set {A, B}\n", NULL, "tag !!set");
    assert_error(GOOD "name: !!binary YQ==\n", NULL, "tag !!binary");
    assert_error(GOOD "!x name: a\n", NULL, "tag !x");
    assert_error(GOOD, "name=! grep", "in quotes if it begins with !");
}

TEST(a_merge_key_takes_what_the_map_lacks)
{
    struct parsed parsed = parse(GOOD "labels: &one {a: 1, b: 1, c: 1}\n"
                                      "env: {a: 0, <<: [{b: 2}, *one, {<<: {d: 4}}], '<<': 5}\n",
                                 NULL);
    static const char *const expected[] = {"a=0", "<<=5", "b=2", "c=1", "d=4"};
    assert_int_equal(parsed.diagnostics.count, 0);
    assert_int_equal(parsed.job->n_env, COUNT_OF(expected));
    for (size_t i = 0; i < COUNT_OF(expected); i++)
        assert_string_equal(parsed.job->env[i], expected[i]);
    parsed_free(&parsed);

    assert_error(GOOD "env: {<<: a}\n", NULL, "the merge key << takes a map");
    assert_error(GOOD "env: {<<: {a: 1}, <<: {b: 2}}\n", NULL, "a map has one merge key");
}

TEST(a_number_that_was_cut_at_its_thousands_is_refused)
{
    assert_error(GOOD, "trainer.max_steps=10.000", "no separator of thousands");
}

TEST(an_option_suits_its_source)
{
    assert_error(GOOD, "data.train.encoding=latin1", "has both x and encoding");
    assert_error(GOOD, "data.train={tokens: a, dtype: float32}",
                 "data.train.dtype: 'float32' is not allowed");
    assert_error(GOOD, "data.train={csv: a, label: b, header: 0}", "expected true or false");
}

TEST(a_setting_replaces_what_was_there)
{
    struct parsed parsed = parse(GOOD "optimizer: {name: adam, lr: 5}\n", "optimizer={momentum: 0.5}");
    assert_string_equal(parsed.job->optimizer->name, "sgd");
    assert_true(parsed.job->optimizer->lr == 0.001 && parsed.job->optimizer->momentum == 0.5);
    parsed_free(&parsed);

    parsed = parse(GOOD, "model.sizes.1=9");
    assert_string_equal(parsed.job->model->options[0]->values[1], "9");
    parsed_free(&parsed);
}

TEST(an_alias_is_a_copy)
{
    struct parsed parsed = parse("model: mlp\ndata: {train: &files {x: a, y: b}, val: *files}\n"
                                 "trainer: {max_steps: 1, batch_size: 1}\n",
                                 "data.train.x=c");
    assert_string_equal(parsed.job->data->train[0]->x, "/jobs/c");
    assert_string_equal(parsed.job->data->val[0]->x, "/jobs/a");
    parsed_free(&parsed);
}

TEST(limits_are_stated)
{
    struct text deep = {0}, laughs = {0};
    memset(text_extend(&deep, DOCUMENT_MAX_BYTES), '[', DOCUMENT_MAX_BYTES);
    assert_error(deep.data, NULL, "nested deeper than the limit of 16 levels");

    text_printf(&laughs, "a0: &a0 [x, x, x, x, x, x, x, x]\n");
    for (int i = 0; i < 12; i++)
        text_printf(&laughs, "a%d: &a%d [*a%d, *a%d, *a%d, *a%d, *a%d, *a%d]\n", i + 1, i + 1, i, i, i, i, i,
                    i);
    assert_error(laughs.data, NULL, "more than the limit of 10000 values");

    text_free(&deep);
    text_free(&laughs);
}

TEST(any_text_is_refused_or_prints_back_the_same)
{
    static const char *const words[] = {"null",  "~",      "\"", "'",       ": ",    "\n",  "\n  ",
                                        "[",     "]",      "{",  "}",       ", ",    "&a ", "*a",
                                        "-",     "- ",     "#",  "\\u2028", "\\x85", "\\t", "\xC3\xA9",
                                        "1e308", "!!str ", "? ", "|\n",     "<<: ",  "!",   NULL};
    struct text sample = {0};
    text_printf(&sample, GOOD
                "workers: {min: 1, max: 2}\nenv: {A: b c}\nfiles: [d]\n"
                "name: \"a b\"\noptimizer: {name: adam, betas: [0.5, 0.6], no_decay: [\"*.bias\", 'x']}\n"
                "callbacks:\n  - {plugin: ./a.so, note: \"some words\", list: []}\n  - epoch_stats\n");
    unit_mutate(&sample, words, 20000, job_holds);
    text_free(&sample);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(defaults_are_filled_in_and_paths_made_absolute),
        cmocka_unit_test(every_error_is_listed_with_its_line),
        cmocka_unit_test(one_mistake_is_one_error),
        cmocka_unit_test(a_source_has_one_form),
        cmocka_unit_test(broken_yaml_is_named_by_line),
        cmocka_unit_test(a_tag_is_obeyed_or_refused),
        cmocka_unit_test(a_merge_key_takes_what_the_map_lacks),
        cmocka_unit_test(a_number_that_was_cut_at_its_thousands_is_refused),
        cmocka_unit_test(an_option_suits_its_source),
        cmocka_unit_test(a_setting_replaces_what_was_there),
        cmocka_unit_test(an_alias_is_a_copy),
        cmocka_unit_test(limits_are_stated),
        cmocka_unit_test(any_text_is_refused_or_prints_back_the_same),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

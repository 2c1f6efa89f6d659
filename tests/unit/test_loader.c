/* The checks at load. Those at compile time are in cluster/test_callbacks.py. */
#include "tests/unit/unit.h"

#include "plugins/loader/table.h"

#include <troupe/callback.h>

static troupe_status plain(void *self, troupe_trainer *trainer)
{
    return self && trainer ? TROUPE_OK : TROUPE_FAILED;
}

static troupe_status with_outputs(void *self, troupe_trainer *trainer, const troupe_outputs *outputs)
{
    return outputs ? plain(self, trainer) : TROUPE_FAILED;
}

TROUPE_CALLBACK("sample", TROUPE_HOOK(on_train_start, plain), TROUPE_HOOK(on_train_epoch_end, with_outputs));

static void assert_refused(troupe_plugin entry, const struct plugin_kind *kind, const char *part)
{
    struct hook_table table;
    struct error err;
    assert_int_equal(hook_table_bind(&entry, kind, &table, &err), STATUS_INVALID);
    assert_contains(err.message, part);
}

static void assert_hook_refused(troupe_hook hook, const char *part)
{
    troupe_plugin entry = troupe_entry;
    entry.hooks = (troupe_hook[]){troupe_entry.hooks[0], hook};
    assert_refused(entry, &plugin_kind_callback, part);
}

TEST(hooks_are_bound_with_their_form)
{
    struct hook_table table;
    struct error err;
    assert_int_equal(hook_table_bind(&troupe_entry, &plugin_kind_callback, &table, &err), STATUS_OK);
    assert_true(table.hooks[TROUPE_ID_on_train_start].function == (void (*)(void))plain);
    assert_int_equal(table.hooks[TROUPE_ID_on_train_epoch_end].form, 1);
    assert_null(table.hooks[TROUPE_ID_teardown].function);
}

TEST(another_version_is_refused)
{
    troupe_plugin entry = troupe_entry;
    entry.abi_major++;
    assert_refused(entry, &plugin_kind_callback, "expected 1.4 or an older minor version, found 2.4");
    entry = troupe_entry;
    entry.abi_minor++;
    assert_refused(entry, &plugin_kind_callback, "found 1.5");
}

TEST(other_sizes_and_kinds_are_refused)
{
    troupe_plugin entry = troupe_entry;
    entry.size -= 4;
    assert_refused(entry, &plugin_kind_callback, "size of troupe_plugin: expected 40 bytes, found 36");
    entry = troupe_entry;
    entry.payload_size += 8;
    assert_refused(entry, &plugin_kind_callback, "expected 16 bytes, found 24");
    assert_refused(troupe_entry, &plugin_kind_model, "expected a model plugin, found a callback plugin");
}

TEST(a_wrong_hook_is_refused_with_expected_and_found)
{
    troupe_hook hook = troupe_entry.hooks[1];
    assert_hook_refused(
        (troupe_hook){hook.name, "int (void *)", hook.function},
        "hook on_train_epoch_end: expected troupe_status (void *, troupe_trainer *) or "
        "troupe_status (void *, troupe_trainer *, const troupe_outputs *), found int (void *)");
    assert_hook_refused((troupe_hook){"on_train_end", hook.signature, hook.function},
                        "hook on_train_end: expected");
    assert_hook_refused((troupe_hook){"on_trian_end", hook.signature, hook.function},
                        "did you mean 'on_train_end'?");
    assert_hook_refused((troupe_hook){hook.name, hook.signature, NULL}, "lacks");
    assert_hook_refused(troupe_entry.hooks[0], "registered twice");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(hooks_are_bound_with_their_form),
        cmocka_unit_test(another_version_is_refused),
        cmocka_unit_test(other_sizes_and_kinds_are_refused),
        cmocka_unit_test(a_wrong_hook_is_refused_with_expected_and_found),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

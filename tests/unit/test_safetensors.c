/* The safetensors library itself reads and writes our files in cluster/test_data.py. */
#include "tests/unit/unit.h"

#include "tests/fuzz/properties.h"
#include "worker/checkpoint/safetensors.h"

static struct text written(void)
{
    static const float values[] = {1, 2, 3, 4, 5, 6, 7};
    struct header_entry entries[] = {{"w", "F32", (size_t[]){2, 3}, 2, 6 * sizeof(float)},
                                     {"b", "F32", .bytes = sizeof(float)}};
    struct text file = {0};
    safetensors_write_entries(entries, COUNT_OF(entries), &(struct strings){0}, &file);
    assert_int_equal(file.length % 8, 0);
    text_append(&file, values, sizeof values);
    return file;
}

static void assert_refused(const char *header, size_t data_bytes, const char *part)
{
    struct text file = {0};
    text_append(&file, &(uint64_t){strlen(header)}, sizeof(uint64_t));
    text_printf(&file, "%s", header);
    memset(text_extend(&file, data_bytes), 0, data_bytes);

    struct safetensors parsed;
    struct error err;
    assert_int_equal(
        safetensors_parse((struct mapping){(unsigned char *)file.data, file.length}, &parsed, &err),
        STATUS_INVALID);
    assert_contains(err.message, part);
    text_free(&file);
}

TEST(what_is_written_reads_back)
{
    struct text file = written();
    struct safetensors parsed;
    struct error err;
    assert_int_equal(
        safetensors_parse((struct mapping){(unsigned char *)file.data, file.length}, &parsed, &err),
        STATUS_OK);

    const struct stored_tensor *w = safetensors_find(&parsed, "w"), *b = safetensors_find(&parsed, "b");
    assert_true(w->rank == 2 && w->shape[0] == 2 && w->shape[1] == 3 && b->rank == 0);
    assert_true(element_read(w->element, w->data + 20) == 6 && element_read(b->element, b->data) == 7);
    assert_null(safetensors_find(&parsed, "c"));
    safetensors_close(&parsed);
    text_free(&file);
}

#define TENSOR(name, type, shape, offsets) \
    "\"" name "\":{\"dtype\":\"" type "\",\"shape\":" shape ",\"data_offsets\":" offsets "}"

TEST(a_refusal_names_the_tensor_and_the_cause)
{
    assert_refused("{" TENSOR("a", "F32", "[2]", "[0,8]") "}", 7, "tensor 'a': truncated");
    assert_refused("{" TENSOR("a", "F32", "[2]", "[0,8]") "}", 9, "bytes after its last tensor");
    assert_refused("{" TENSOR("a", "F32", "[3]", "[0,8]") "}", 8, "do not fit its shape [3]");
    assert_refused("{" TENSOR("a", "C64", "[1]", "[0,8]") "}", 8, "has the type 'C64'");
    assert_refused("{" TENSOR("a", "F32", "[-2]", "[0,8]") "}", 8, "its shape is not");
    assert_refused("{" TENSOR("a", "F32", "[4611686018427387904]", "[0,0]") "}", 0, "do not fit");
    assert_refused("{" TENSOR("a", "F32", "[2]", "[0,8]") "," TENSOR("b", "F32", "[1]", "[4,8]") "}", 8,
                   "'b' does not begin");
    assert_refused("{" TENSOR("a", "F32", "[1]", "[0,4]") "," TENSOR("a", "F32", "[1]", "[4,8]") "}", 8,
                   "duplicate");
}

TEST(deep_nesting_is_refused)
{
    struct text header = {0};
    text_printf(&header, "{\"a\":");
    memset(text_extend(&header, 100000), '[', 100000);
    assert_refused(header.data, 0, "maximum parsing depth");
    text_free(&header);
}

TEST(any_bytes_are_refused_or_readable)
{
    static const char *const words[] = {"0",   "-", ",", "[", "]", "\"", "F16", "9223372036854775807",
                                        "1.5", NULL};
    struct text file = written();
    for (size_t length = 0; length < file.length; length++)
        assert_false(safetensors_holds((unsigned char *)file.data, length));
    unit_mutate(&file, words, 20000, safetensors_holds);
    text_free(&file);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(what_is_written_reads_back),
        cmocka_unit_test(a_refusal_names_the_tensor_and_the_cause),
        cmocka_unit_test(deep_nesting_is_refused),
        cmocka_unit_test(any_bytes_are_refused_or_readable),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* Files as numpy really writes them are read in cluster/test_data.py. */
#include "tests/unit/unit.h"

#include "tests/fuzz/properties.h"
#include "worker/data/format/array.h"

#include <libdeflate.h>
#include <math.h>

static struct text npy(const char *dictionary, size_t data_bytes)
{
    struct text file = {0};
    uint16_t length = (uint16_t)strlen(dictionary);
    text_append(&file, "\x93NUMPY\1\0", 8);
    text_append(&file, &length, sizeof length);
    text_printf(&file, "%s", dictionary);
    for (size_t i = 0; i < data_bytes; i++)
        text_append(&file, &(unsigned char){(unsigned char)i}, 1);
    return file;
}

static struct text idx(void)
{
    struct text file = {0};
    text_append(&file, "\0\0\x0B\2\0\0\0\2\0\0\0\2\0\1\1\0\xFF\xFE\x80\0", 20);
    return file;
}

static void append_gzipped(struct text *out, const char *bytes, size_t size)
{
    char member[1024];
    struct libdeflate_compressor *compressor = libdeflate_alloc_compressor(6);
    text_append(out, member, libdeflate_gzip_compress(compressor, bytes, size, member, sizeof member));
    libdeflate_free_compressor(compressor);
}

static struct mapping view(const struct text *file)
{
    return (struct mapping){(const unsigned char *)file->data, file->length};
}

static enum status parse(const struct text *file, struct array *out, struct error *err)
{
    return array_parse((struct contents){.view = view(file)}, (struct npz_choice){"", "x", "data", false},
                       out, err);
}

static void assert_refused(struct text file, const char *part)
{
    struct array array;
    struct error err;
    assert_int_equal(parse(&file, &array, &err), STATUS_INVALID);
    assert_contains(err.message, part);
    text_free(&file);
}

TEST(idx_is_big_endian_and_gzip_may_have_members)
{
    struct text plain = idx(), zipped = {0};
    append_gzipped(&zipped, plain.data, 5);
    append_gzipped(&zipped, plain.data + 5, plain.length - 5);

    for (int i = 0; i < 2; i++) {
        struct array array;
        struct error err;
        assert_int_equal(parse(i ? &zipped : &plain, &array, &err), STATUS_OK);
        assert_true(array.rows == 2 && array.columns == 2);
        assert_true(array_at(&array, 0, 0) == 1 && array_at(&array, 0, 1) == 256);
        assert_true(array_at(&array, 1, 0) == -2 && array_at(&array, 1, 1) == -32768);
        array_close(&array);
    }
    text_free(&plain);
    text_free(&zipped);
}

TEST(half_precision_has_its_edges)
{
    struct element half = {ELEMENT_FLOAT, 2, true};
    assert_true(element_read(half, (const unsigned char *)"\x3C\x00") == 1);
    assert_true(element_read(half, (const unsigned char *)"\xFB\xFF") == -65504);
    assert_true(element_read(half, (const unsigned char *)"\x00\x01") == 0x1p-24);
    assert_true(isinf(element_read(half, (const unsigned char *)"\x7C\x00")));
    assert_true(isnan(element_read(half, (const unsigned char *)"\x7E\x00")));
}

TEST(a_refusal_names_the_cause)
{
    assert_refused(npy("{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3)}", 23), "truncated");
    assert_refused(npy("{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3)}", 25), "longer than");
    assert_refused(npy("{'descr': '|O', 'fortran_order': False, 'shape': (2,)}", 0), "plain numbers");
    assert_refused(npy("{'descr': [('a', '<f4')], 'fortran_order': False, 'shape': (2,)}", 8), "structured");
    assert_refused(npy("{'descr': '<f4', 'fortran_order': False, 'shape': ()}", 4), "single number");
    assert_refused(npy("{'descr': '<f4', 'shape': (2,), 'shape': (2,)}", 8), "malformed");
    assert_refused(npy("{'descr': '|u1', 'fortran_order': False, 'shape': (1,1,1,1,1,1,1,1,1)}", 1),
                   "limit of 8");
    assert_refused(npy("{'descr': '<f8', 'fortran_order': False, 'shape': (4294967296, 4294967296)}", 0),
                   "larger than any");
}

TEST(a_gzip_bomb_is_refused_by_its_header)
{
    struct text plain = npy("{'descr': '|u1', 'fortran_order': False, 'shape': (100000000000,)}", 9),
                zipped = {0};
    append_gzipped(&zipped, plain.data, plain.length);
    assert_refused(zipped, "over the limit of 4.0 GiB");
    text_free(&plain);
}

TEST(no_prefix_of_a_file_is_accepted)
{
    struct text files[] = {npy("{'descr': '<i2', 'fortran_order': True, 'shape': (2, 3), }", 12), idx(), {0}};
    append_gzipped(&files[2], files[0].data, files[0].length);
    for (size_t i = 0; i < COUNT_OF(files); i++) {
        for (size_t length = 0; length <= files[i].length; length++)
            assert_int_equal(array_holds(view(&files[i]).bytes, length), length == files[i].length);
        text_free(&files[i]);
    }
}

TEST(any_bytes_are_refused_or_readable)
{
    static const char *const words[] = {"0", "9", ",", "(", ")", "'", "True", ">", "18446744073709551615",
                                        "L", NULL};
    struct text files[] = {
        npy("{'descr': '<f2', 'fortran_order': True, 'shape': (2, 3, 4), }", 48), idx(), {0}};
    append_gzipped(&files[2], files[0].data, files[0].length);
    for (size_t i = 0; i < COUNT_OF(files); i++) {
        unit_mutate(&files[i], words, 10000, array_holds);
        text_free(&files[i]);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(idx_is_big_endian_and_gzip_may_have_members),
        cmocka_unit_test(half_precision_has_its_edges),
        cmocka_unit_test(a_refusal_names_the_cause),
        cmocka_unit_test(a_gzip_bomb_is_refused_by_its_header),
        cmocka_unit_test(no_prefix_of_a_file_is_accepted),
        cmocka_unit_test(any_bytes_are_refused_or_readable),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* Tables as people save them are read in cluster/test_tables.py and the files beside it. */
#include "tests/unit/unit.h"

#include "base/random.h"
#include "tests/fuzz/properties.h"
#include "worker/data/table/csv.h"
#include "worker/data/table/decimal.h"

#include <stdio.h>
#include <stdlib.h>

static bool parse(const char *text, char mark, struct decimal *out)
{
    return decimal_parse(text, strlen(text), mark, out);
}

TEST(a_number_is_rounded_as_strtod_rounds_it)
{
    for (uint64_t i = 0; i < 200000; i++) {
        char text[64];
        double scale = (double)(UINT64_C(1) << random_bits(1, i) % 40);
        snprintf(text, sizeof text, i % 5 ? "%.*f" : "%.*e", (int)(i % 19), random_normal(2, i) * scale);
        double expected = strtod(text, NULL);

        struct decimal number;
        assert_true(parse(text, '.', &number) && number.value == expected);
        char *point = strchr(text, '.');
        if (point)
            *point = ',';
        assert_true(parse(text, ',', &number) && number.value == expected);
    }
}

TEST(thousands_come_in_threes_behind_one_separator)
{
    static const char *const good[] = {"1,234,567.5", "+1 234 567.50", "1'234'567.5",
                                       "1\u202F234\u202F567.5"};
    static const char *const bad[] = {
        "",      ".",   "-",   "1,23", "1234,567", "0,123", "1,234 567", "1,2345", "1.2.3", "--1", "1e",
        "1e999", "nan", "inf", "0x10", "1.5,000",  "12 kg", "$1",        "5%",     "1_000", "+-1", "1,234,"};
    struct decimal number;
    for (size_t i = 0; i < COUNT_OF(good); i++)
        assert_true(parse(good[i], '.', &number) && number.value == 1234567.5 && !number.is_ambiguous);
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        assert_false(parse(bad[i], '.', &number));

    assert_true(parse("\u22121.250", ',', &number) && number.value == -1250 && number.is_ambiguous);
    assert_true(parse("-1.250", '.', &number) && number.value == -1.25 && number.is_ambiguous);
    assert_true(parse("0.250", '.', &number) && !number.is_ambiguous);
    assert_false(parse("0.250", ',', &number));
}

/* Each row is "line:cell|cell|". */
static void assert_rows(const char *text, char delimiter, const char *expected)
{
    struct csv csv;
    struct text found = {0};
    csv_start(&csv, (struct mapping){(const unsigned char *)text, strlen(text)}, delimiter);
    while (csv_next(&csv)) {
        text_printf(&found, "%zu:", csv.line);
        for (size_t i = 0; i < csv.width; i++)
            text_printf(&found, "%s|", csv_cell_string(&csv, csv.cells[i]));
    }
    assert_string_equal(text_string(&found), expected);
    text_free(&found);
    csv_stop(&csv);
}

TEST(cells_are_split_and_lines_counted)
{
    assert_rows("a, \"b,\"\"c\"\"\" ,\r\n\r\n,,\r\"x\r\ny\",\u00A0z\n1", ',', "1:a|b,\"c\"||4:x\ny|z|6:1|");
    assert_rows("  a \t \"b c\"  \"\" \n1\t2\n", CSV_SPACES, "1:a|b c||2:1|2|");
    assert_rows("\ta\t\tb \n", '\t', "1:|a||b|");
    assert_rows("1,5\n", CSV_NO_DELIMITER, "1:1,5|");
}

TEST(a_quote_that_is_not_closed_swallows_no_row)
{
    assert_rows("1,\"a\n2,b\n", ',', "1:1|\"a|2:2|b|");
    assert_rows("1,\"a\n2,\"b\"\n", ',', "1:1|\"a|2:2|b|");
    assert_rows("5\" pipe,\"", ',', "1:5\" pipe|\"|");
}

TEST(any_bytes_are_refused_or_read_the_same_later)
{
    static const char *const words[] = {"\n",   "\r", ";",       ",",     ".",    "\"", " ",    "\t", "NA",
                                        "kind", "0",  "e\u0301", "1.250", "1e38", "#",  "true", NULL};
    struct text file = {0};
    text_printf(&file, "Birds\nId;island;bill;mass;kind\n1;North;39,1;3.750,0;tern\n"
                       "2;\"Reef; the \"\"long\"\"\";NA;4.675,5;gull\n3;North;46,5;980,0;tern\n");
    assert_true(table_holds((const unsigned char *)file.data, file.length));
    unit_mutate(&file, words, 5000, table_holds);
    text_free(&file);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_number_is_rounded_as_strtod_rounds_it),
        cmocka_unit_test(thousands_come_in_threes_behind_one_separator),
        cmocka_unit_test(cells_are_split_and_lines_counted),
        cmocka_unit_test(a_quote_that_is_not_closed_swallows_no_row),
        cmocka_unit_test(any_bytes_are_refused_or_read_the_same_later),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

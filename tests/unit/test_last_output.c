/* What is quoted of a worker that has failed, and what is masked before that. */
#include "rpc/job/secrets.h"
#include "scheduler/state/last_output.h"
#include "tests/unit/unit.h"

#include "base/numbers.h"

#define TRACEBACK \
    "[rank1]: Traceback (most recent call last):\n[rank1]:   File \"train.py\", line 3\n[rank1]: KeyError: 'lr'\n"

/* It is given in pieces of every size. */
static void assert_excerpt(const char *output, const char *lines, const char *summary)
{
    for (size_t piece = 1; piece <= strlen(output); piece++) {
        struct text kept = {0};
        bool has_traceback = false;
        for (size_t at = 0; at < strlen(output); at += piece)
            has_traceback |= last_output_add(&kept, output + at, size_min(piece, strlen(output) - at));

        struct excerpt excerpt = last_output_excerpt(&(struct text){0}, &kept, has_traceback);
        assert_string_equal(excerpt.lines, lines);
        assert_string_equal(excerpt.summary, summary);
        free(excerpt.lines);
        free(excerpt.summary);
        text_free(&kept);
    }
}

TEST(the_exception_is_found_among_other_lines)
{
    assert_excerpt("a warning\n" TRACEBACK "a later warning\n", TRACEBACK "a later warning\n",
                   "KeyError: 'lr'");
}

#define NINE "1\n2\n3\n4\n5\n6\n7\n8\n9\n"

TEST(a_traceback_hides_no_later_error)
{
    assert_excerpt(TRACEBACK NINE NINE NINE "fatal: NaN\n", TRACEBACK NINE "...\n" NINE "fatal: NaN\n",
                   "fatal: NaN");
}

TEST(a_warning_hides_no_error_on_stdout)
{
    struct text output = {0}, errors = {0};
    text_printf(&output, "ERROR no data\n");
    text_printf(&errors, "UserWarning: it is deprecated\n");
    struct excerpt excerpt = last_output_excerpt(&output, &errors, false);
    assert_string_equal(excerpt.summary, "ERROR no data");
    free(excerpt.lines);
    free(excerpt.summary);
    text_free(&output);
    text_free(&errors);
}

TEST(without_a_traceback_it_is_the_last_lines_as_a_terminal_shows_them)
{
    assert_excerpt("0\n1\n2\n3\n4\n5\n6\n7\n8\n 10%\r 20%\r\n\033[31mno disk\033[0m\a\n\n",
                   "1\n2\n3\n4\n5\n6\n7\n8\n 20%\nno disk\n", "no disk");
}

TEST(a_secret_is_masked_wherever_the_output_is_cut)
{
    char *secrets[] = {"KEY=abcabcd", "LONGER=abcabcdef", "PEM=first line\n  second line \nend"};
    const char *output = "abcabcabcd abcabcdef abcabc\nsecond line,first line abcab";
    for (size_t piece = 1; piece <= strlen(output); piece++) {
        struct text held = {0}, masked = {0};
        for (size_t at = 0; at < strlen(output); at += piece) {
            text_append(&held, output + at, size_min(piece, strlen(output) - at));
            text_consume(&held, secrets_mask((struct strings){secrets, COUNT_OF(secrets)}, held.data,
                                             held.length, at + piece >= strlen(output), &masked));
        }
        assert_string_equal(masked.data,
                            "abc[secret KEY] [secret LONGER] abcabc\n[secret PEM],[secret PEM] abcab");
        text_free(&held);
        text_free(&masked);
    }
}

TEST(a_message_that_was_cut_short_keeps_no_part_of_a_secret)
{
    char *secret = "KEY=0123456789abcdefghij";
    char *masked = secrets_mask_string((struct strings){&secret, 1},
                                       "0123456789abc (on node a); 01234; 0123456789abcdefghij");
    assert_string_equal(masked, "[secret KEY] (on node a); 01234; [secret KEY]");
    free(masked);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_exception_is_found_among_other_lines),
        cmocka_unit_test(a_traceback_hides_no_later_error),
        cmocka_unit_test(a_warning_hides_no_error_on_stdout),
        cmocka_unit_test(a_message_that_was_cut_short_keeps_no_part_of_a_secret),
        cmocka_unit_test(without_a_traceback_it_is_the_last_lines_as_a_terminal_shows_them),
        cmocka_unit_test(a_secret_is_masked_wherever_the_output_is_cut),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

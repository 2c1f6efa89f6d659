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

        struct excerpt excerpt = last_output_excerpt(&kept, has_traceback);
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

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_exception_is_found_among_other_lines),
        cmocka_unit_test(without_a_traceback_it_is_the_last_lines_as_a_terminal_shows_them),
        cmocka_unit_test(a_secret_is_masked_wherever_the_output_is_cut),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

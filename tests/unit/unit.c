#include "tests/unit/unit.h"

#include "base/numbers.h"
#include "base/random.h"

void unit_assert_contains(const char *text, const char *part, const char *file, int line)
{
    if (!strstr(text, part)) {
        print_error("\"%s\" does not contain \"%s\"\n", text, part);
        _fail(file, line);
    }
}

size_t rng_below(struct rng *rng, size_t limit)
{
    return random_bits(rng->seed, rng->draws++) % limit;
}

float rng_float(struct rng *rng)
{
    return (float)(2 * random_uniform(rng->seed, rng->draws++) - 1);
}

static void damage(struct rng *rng, struct text *text, const char *const *words, size_t word_count)
{
    size_t at = rng_below(rng, text->length + 1), cut = size_min(rng_below(rng, 4), text->length - at);
    unsigned char byte = (unsigned char)rng_below(rng, 256);

    struct text changed = {0};
    text_append(&changed, text->data, at);
    size_t kind = rng_below(rng, 8);
    if (kind == 0) {
        cut = text->length - at;
    } else if (kind < 5) {
        cut = size_min(1, text->length - at);
        text_append(&changed, &byte, 1);
    } else if (kind < 7) {
        text_printf(&changed, "%s", words[rng_below(rng, word_count)]);
    }
    text_append(&changed, text_string(text) + at + cut, text->length - at - cut);

    text_free(text);
    *text = changed;
}

void unit_mutate(const struct text *sample, const char *const *words, size_t trials,
                 bool (*holds)(const unsigned char *bytes, size_t size))
{
    size_t word_count = 1, accepted = 0;
    while (words[word_count])
        word_count++;

    for (size_t trial = 0; trial < trials; trial++) {
        struct rng rng = {.seed = trial};
        struct text text = {0};
        text_append(&text, sample->data, sample->length);
        for (size_t changes = 1 + rng_below(&rng, 3); changes > 0; changes--)
            damage(&rng, &text, words, word_count);

        unsigned char *exact = memcpy(memory_new(text.length, 1), text_string(&text), text.length);
        accepted += holds(exact, text.length);
        free(exact);
        text_free(&text);
    }
    assert_in_range(accepted, 1, trials - 1);
}

/* The types of key that say how much a worker takes. */
#include "rpc/job/values.h"

#include <inttypes.h>
#include <stdio.h>

static struct short_string describe_gpus(const struct key *key)
{
    struct short_string short_string;
    snprintf(short_string.string, sizeof short_string.string, "%.60s, or a fraction such as 0.25",
             describe_integer_range(key->least, key->most).string);
    return short_string;
}

static void read_gpus(const struct key_reader *reader, const struct key *key, const struct node *node,
                      struct field field)
{
    static const struct bounds fraction = {.least = 0.001, .most = 1, .below = true};
    struct error err;
    int64_t whole;
    const char *text = value_scalar(reader, key->name, node, describe_gpus(key).string);
    if (text && scalar_integer(text, key->least, key->most, &whole, &err))
        *(double *)field.value = (double)whole;
    else if (text && !scalar_number(text, fraction, field.value, &err))
        diagnostics_add(reader->diagnostics, key->name, "expected %s, found %s", describe_gpus(key).string,
                        format_quoted(text).string);
}

static void write_gpus(const struct key *key, struct field field, struct text *out)
{
    key_number.write(key, field, out);
}

const struct key_type key_gpus = {read_gpus, write_gpus, describe_gpus};

static void read_bytes(const struct key_reader *reader, const struct key *key, const struct node *node,
                       struct field field)
{
    struct error err;
    const char *text = value_scalar(reader, key->name, node, SCALAR_BYTES);
    if (text && !scalar_bytes(text, field.value, &err))
        diagnostics_add(reader->diagnostics, key->name, "%s", err.message);
}

static void write_bytes(const struct key *key, struct field field, struct text *out)
{
    (void)key;
    static const char *const units[] = {"", "K", "M", "G"};
    int64_t amount = *(int64_t *)field.value;
    const char *const *unit = units;
    for (; amount > 0 && amount % 1024 == 0 && **unit != 'G'; unit++)
        amount /= 1024;
    if (amount > 0)
        text_printf(out, "%" PRId64 "%s", amount, *unit);
}

static struct short_string describe_bytes(const struct key *key)
{
    (void)key;
    return (struct short_string){SCALAR_BYTES};
}

const struct key_type key_bytes = {read_bytes, write_bytes, describe_bytes};

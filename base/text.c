#include "base/text.h"

#include "base/memory.h"
#include "base/numbers.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void *text_extend(struct text *text, size_t length)
{
    if (!text->data || text->length + length >= text->capacity) {
        text->capacity = size_max(2 * text->capacity, text->length + length + 64);
        text->data = memory_resize(text->data, text->capacity);
    }
    text->length += length;
    text->data[text->length] = '\0';
    return text->data + text->length - length;
}

void text_append(struct text *text, const void *bytes, size_t length)
{
    if (length > 0)
        memcpy(text_extend(text, length), bytes, length);
}

void text_vprintf(struct text *text, const char *format, va_list arguments)
{
    va_list again;
    va_copy(again, arguments);
    int length = vsnprintf(NULL, 0, format, again);
    va_end(again);
    if (length > 0)
        vsnprintf(text_extend(text, (size_t)length), (size_t)length + 1, format, arguments);
}

void text_printf(struct text *text, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    text_vprintf(text, format, arguments);
    va_end(arguments);
}

void text_consume(struct text *text, size_t length)
{
    if (length == 0)
        return;
    text->length -= length;
    memmove(text->data, text->data + length, text->length + 1);
}

void text_truncate(struct text *text, size_t length)
{
    if (length < text->length) {
        text->length = length;
        text->data[length] = '\0';
    }
}

const char *text_string(const struct text *text)
{
    return text->data ? text->data : "";
}

void text_free(struct text *text)
{
    free(text->data);
    *text = (struct text){0};
}

char *text_release(struct text *text)
{
    char *string = text->data ? text->data : string_copy("");
    *text = (struct text){0};
    return string;
}

void text_shorten(struct text *text, size_t length)
{
    if (text->length <= length)
        return;
    while (length > 0 && (text->data[length] & 0xC0) == 0x80)
        length--;
    text_truncate(text, length);
    text_printf(text, "...");
}

void text_add_shell_word(struct text *text, const char *word)
{
    static const char plain[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+=.,:/@%";
    const char *quote = *word && !word[strspn(word, plain)] ? "" : "'";
    text_printf(text, "%s%s", text->length > 0 ? " " : "", quote);
    for (const char *c = word; *c; c++)
        *c == '\'' ? text_printf(text, "'\\''") : text_append(text, c, 1);
    text_printf(text, "%s", quote);
}

struct short_string format_bytes(size_t bytes)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB"};
    double amount = (double)bytes;
    size_t unit = 0;
    for (; amount >= 1024 && unit + 1 < COUNT_OF(units); unit++)
        amount /= 1024;

    struct short_string short_string;
    snprintf(short_string.string, sizeof short_string.string, "%.*f %s", unit ? 1 : 0, amount, units[unit]);
    return short_string;
}

struct short_string format_duration(double seconds)
{
    static const struct {
        const char *name;
        double seconds;
    } units[] = {{"d", 86400}, {"h", 3600}, {"m", 60}, {"s", 1}};
    size_t unit = 0;
    while (unit + 1 < COUNT_OF(units) && fmod(seconds, units[unit].seconds) != 0)
        unit++;

    struct short_string short_string;
    snprintf(short_string.string, sizeof short_string.string, "%.15g%s", seconds / units[unit].seconds,
             units[unit].name);
    return short_string;
}

struct short_string format_shape(const size_t *shape, size_t rank)
{
    struct text text = {0};
    for (size_t i = 0; i < rank; i++)
        text_printf(&text, "%s%zu", i ? ", " : "", shape[i]);

    struct short_string short_string;
    snprintf(short_string.string, sizeof short_string.string, "[%.90s]", text_string(&text));
    text_free(&text);
    return short_string;
}

struct short_string format_quoted(const char *input)
{
    size_t length = strnlen(input, 80);
    while (length > 0 && (input[length] & 0xC0) == 0x80) /* not inside a UTF-8 character */
        length--;

    struct short_string short_string;
    snprintf(short_string.string, sizeof short_string.string, "'%.*s%s'", (int)length, input,
             input[length] ? "..." : "");
    for (char *c = short_string.string; *c; c++)
        if ((unsigned char)*c < ' ' || *c == 0x7F)
            *c = '?';
    return short_string;
}

struct short_string format_number(double number)
{
    struct short_string short_string;
    for (int digits = DBL_DIG; digits <= DBL_DECIMAL_DIG; digits++) {
        snprintf(short_string.string, sizeof short_string.string, "%.*g", digits, number);
        if (strtod(short_string.string, NULL) == number)
            break;
    }
    return short_string;
}

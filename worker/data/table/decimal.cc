/* In C++ for fast_float, which rounds as strtod does in a fraction of the time. */
#include "worker/data/table/decimal.h"

#include <algorithm>
#include <cmath>
#include <fast_float/fast_float.h>
#include <string_view>

namespace
{

constexpr size_t most_bytes = 400; /* for a double with all its digits and no exponent */

bool is_digit(char c)
{
    return c >= '0' && c <= '9';
}

size_t count_digits(std::string_view text)
{
    size_t count = 0;
    while (count < text.size() && is_digit(text[count]))
        count++;
    return count;
}

bool take(std::string_view &text, std::string_view start)
{
    bool is_there = text.substr(0, start.size()) == start;
    text.remove_prefix(is_there ? start.size() : 0);
    return is_there;
}

/* Of a number with no sign and no groups. */
inline bool convert(std::string_view text, char mark, decimal *out)
{
    size_t whole = count_digits(text);
    bool has_mark = whole < text.size() && text[whole] == mark;
    if (whole == 0 && !has_mark)
        return false;

    double value = 0;
    const char *end = text.data() + text.size();
    const fast_float::from_chars_result result = fast_float::from_chars_advanced(
        text.data(), end, value, fast_float::parse_options(fast_float::chars_format::general, mark));
    bool has_three_decimals =
        has_mark && text.size() == whole + 4 && count_digits(text.substr(whole + 1)) == 3;
    *out = {value, has_mark, false, has_three_decimals && decimal_could_be_group(text.data(), whole)};
    return result.ec == std::errc() && result.ptr == end && std::isfinite(value);
}

/* The separator of thousands that `text` begins with, or an empty one. */
std::string_view separator_at(std::string_view text, char mark)
{
    for (std::string_view separator :
         {mark == '.' ? "," : ".", " ", "'", "\u00A0", "\u2009", "\u202F", "\u2019"})
        if (take(text, separator))
            return separator;
    return {};
}

/* Copies the number without its separators, and converts that. */
[[gnu::noinline]] bool convert_grouped(std::string_view text, char mark, decimal *out)
{
    size_t whole = count_digits(text);
    const std::string_view separator = separator_at(text.substr(whole), mark);
    if (separator.empty() || !decimal_could_be_group(text.data(), whole) || text.size() > most_bytes)
        return false;

    char plain[most_bytes], *to = std::copy_n(text.data(), whole, plain);
    std::string_view rest = text.substr(whole);
    for (; take(rest, separator); rest.remove_prefix(3)) {
        if (count_digits(rest) != 3)
            return false;
        to = std::copy_n(rest.data(), 3, to);
    }
    to = std::copy(rest.begin(), rest.end(), to);
    if (!convert({plain, static_cast<size_t>(to - plain)}, mark, out))
        return false;

    out->is_grouped = separator == "," || separator == ".";
    out->is_ambiguous = out->is_grouped && text.size() == whole + 4;
    return true;
}

} // namespace

[[gnu::flatten]] bool decimal_parse_long(const char *start, size_t length, char mark, decimal *out)
{
    bool is_negative = *start == '-';
    std::string_view text(start + is_negative, length - is_negative);
    if (text.empty() || !is_digit(text[0]))
        is_negative = is_negative || (!take(text, "+") && take(text, "\u2212"));
    if (!convert(text, mark, out) && !convert_grouped(text, mark, out))
        return false;

    out->value *= 1 - 2 * is_negative;
    return true;
}

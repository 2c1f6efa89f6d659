/* In C++ for std::from_chars, which rounds as strtod does in a fifth of the time. */
#include "worker/data/table/decimal.h"

#include <algorithm>
#include <charconv>
#include <cstdint>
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
    return std::find_if_not(text.begin(), text.end(), is_digit) - text.begin();
}

bool take(std::string_view &text, std::string_view start)
{
    bool is_there = text.substr(0, start.size()) == start;
    text.remove_prefix(is_there ? start.size() : 0);
    return is_there;
}

/* Of digits, a point and an exponent: no sign, and no "nan" or "inf". */
bool convert(std::string_view text, double *out)
{
    if (text.empty() || !(is_digit(text[0]) || text[0] == '.'))
        return false;
    const std::from_chars_result result = std::from_chars(text.data(), text.data() + text.size(), *out);
    return result.ec == std::errc() && result.ptr == text.data() + text.size();
}

/* Whether one to three digits, a dot or a comma, and three digits are all of it. */
bool is_ambiguous(std::string_view text)
{
    size_t at = text.size() - 4;
    return text.size() >= 5 && text.size() <= 7 && (text[at] == '.' || text[at] == ',') && text[0] != '0' &&
           count_digits(text) == at && count_digits(text.substr(at + 1)) == 3;
}

/* Most cells are a few digits and perhaps the mark. A double holds those digits and their power of ten
 * exactly, so one division rounds as it should. */
bool convert_short(std::string_view text, char mark, decimal *out)
{
    static constexpr double powers[] = {1,   1e1, 1e2,  1e3,  1e4,  1e5,  1e6,  1e7,
                                        1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14, 1e15};
    if (text.size() >= std::size(powers))
        return false;

    int64_t digits = 0;
    size_t mark_at = text.size();
    for (size_t i = 0; i < text.size(); i++) {
        if (is_digit(text[i]))
            digits = 10 * digits + (text[i] - '0');
        else if (text[i] == mark && mark_at == text.size())
            mark_at = i;
        else
            return false;
    }
    out->has_mark = mark_at < text.size();
    out->value = static_cast<double>(digits) / powers[text.size() - mark_at - out->has_mark];
    return text.size() > static_cast<size_t>(out->has_mark);
}

/* The separator that comes first in `text`, or an empty one. */
std::string_view separator_at(std::string_view text, char mark)
{
    for (std::string_view separator :
         {mark == '.' ? "," : ".", " ", "'", "\u00A0", "\u2009", "\u202F", "\u2019"})
        if (take(text, separator))
            return separator;
    return {};
}

/* Spells it again with a point and no groups, if need be. */
bool convert_long(std::string_view text, char mark, decimal *out)
{
    if (mark == '.' && convert(text, &out->value)) {
        out->has_mark = std::find(text.begin(), text.end(), '.') != text.end();
        return true;
    }
    if (text.size() > most_bytes)
        return false;

    char plain[most_bytes], *to = plain;
    auto copy = [&](size_t count) {
        to = std::copy_n(text.data(), count, to);
        text.remove_prefix(count);
    };

    size_t whole = count_digits(text);
    bool may_group = whole >= 1 && whole <= 3 && text[0] != '0';
    copy(whole);
    out->has_mark = !text.empty() && text[0] == mark;
    std::string_view separator = may_group && !out->has_mark ? separator_at(text, mark) : std::string_view();
    out->is_grouped = separator == "," || separator == ".";
    while (!separator.empty() && take(text, separator)) {
        if (count_digits(text) != 3)
            return false;
        copy(3);
    }

    out->has_mark = take(text, {&mark, 1});
    if (out->has_mark)
        *to++ = '.';
    if (text.find('.') != std::string_view::npos)
        return false;
    copy(text.size());
    return convert({plain, static_cast<size_t>(to - plain)}, &out->value);
}

} // namespace

bool decimal_parse(const char *start, size_t length, char mark, decimal *out)
{
    if (length == 0)
        return false;

    bool is_negative = *start == '-';
    std::string_view text(start + is_negative, length - is_negative);
    if (!is_negative && !is_digit(*start) && !take(text, "+"))
        is_negative = take(text, "\u2212");

    *out = {0, false, false, is_ambiguous(text)};
    if (!convert_short(text, mark, out) && !convert_long(text, mark, out))
        return false;
    out->value *= 1 - 2 * is_negative; /* signs are too random to branch on */
    return true;
}

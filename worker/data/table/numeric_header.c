#include "worker/data/table/numeric_header.h"

#include "worker/data/table/decimal.h"

#include <string.h>

/* A sample of so few whole numbers, or of such small ones, may look like a header by chance. */
enum { FEW_COLUMNS = 4, SMALL_NUMBER = 100 };

static bool is_number(const char *text)
{
    return decimal_parse(text, strlen(text), '.', &(struct decimal){0});
}

size_t numeric_header_find_sample_above(const struct row_summary *rows, const struct row_summary *header)
{
    for (const struct row_summary *row = rows; row->line < header->line; row++) {
        bool is_like_a_sample =
            header->has_number ? row->has_number : row->values > row->texts && !row->values_count_up;
        if (row->filled >= header->filled && is_like_a_sample)
            return row->line;
    }
    return 0;
}

bool numeric_header_has_names(const struct layout *layout, const char *known)
{
    const struct row_summary *header = &layout->header, *next = &layout->next;
    bool has_text_above_number =
        header->texts >= header->values && next->texts < header->texts && next->values > header->values;
    return header->values == 0 || (!is_number(known) && (header->has_known_name || has_text_above_number));
}

bool numeric_header_is_deliberate(const struct layout *layout, bool has_all_columns)
{
    const struct row_summary *header = &layout->header;
    if (header->values > FEW_COLUMNS ||
        (has_all_columns && header->values > 1 && header->first_value > SMALL_NUMBER))
        return has_all_columns || header->values_count_up;
    return header->values_count_up && header->values > 1 && header->first_value == 0 &&
           layout->next.has_fraction;
}

bool numeric_header_is_distinctive(const struct layout *layout)
{
    return layout->header.texts > 0 || layout->header.values > FEW_COLUMNS;
}

bool numeric_header_is_refuted(const struct layout *layout, const char *column_name, const char *label)
{
    return layout->header.has_number && strcmp(label, column_name) == 0 && !is_number(label);
}

#include "base/string_list.h"

#include "base/memory.h"

#include <stdlib.h>
#include <string.h>

void strings_add(struct strings *strings, char *string)
{
    *APPEND(strings->items, strings->count) = string;
}

bool strings_have(const struct strings *strings, const char *string)
{
    for (size_t i = 0; i < strings->count; i++)
        if (strcmp(strings->items[i], string) == 0)
            return true;
    return false;
}

void strings_free(struct strings *strings)
{
    for (size_t i = 0; i < strings->count; i++)
        free(strings->items[i]);
    free(strings->items);
    *strings = (struct strings){0};
}

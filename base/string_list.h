/* A list that owns its strings. A zeroed one is empty. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct strings {
    char **items;
    size_t count;
};

/* Takes `string`. */
void strings_add(struct strings *strings, char *string);

bool strings_have(const struct strings *strings, const char *string);
void strings_free(struct strings *strings);

/* A map from strings to pointers, in the order of strcmp. So a folder's path comes before those inside it. A
 * zeroed one is empty. */
#pragma once

#include <stddef.h>

struct string_map {
    void *root;
    size_t count;
};

/* An item keeps its address until it is removed. */
struct map_item {
    void *value;
    char key[];
};

/* NULL if there is no such key. */
void *string_map_get(const struct string_map *map, const char *key);

/* Adds the key, with a NULL value, unless it is there. */
struct map_item *string_map_put(struct string_map *map, const char *key);

/* Returns the key's value. If there is none, it first becomes `size` zeroed bytes from the heap. */
void *string_map_get_or_create(struct string_map *map, const char *key, size_t size);

/* The value is the caller's to free. */
void string_map_remove(struct string_map *map, const char *key);

/* All the items in order, NULL last. The caller frees the list. */
struct map_item **string_map_items(const struct string_map *map);

/* Leaves it empty. `free_value` may be NULL. */
void string_map_free(struct string_map *map, void (*free_value)(void *value));

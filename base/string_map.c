/* The C library's balanced tree, whose keys are the strings inside our items. */
#include "base/string_map.h"

#include "base/memory.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

static int compare(const void *a, const void *b)
{
    return strcmp(a, b);
}

static struct map_item *item_at(const void *node)
{
    return node ? CONTAINER_OF(*(char *const *)node, struct map_item, key) : NULL;
}

void *string_map_get(const struct string_map *map, const char *key)
{
    const struct map_item *item = item_at(tfind(key, &map->root, compare));
    return item ? item->value : NULL;
}

struct map_item *string_map_put(struct string_map *map, const char *key)
{
    const char **node = memory_require(tsearch(key, &map->root, compare));
    if (*node == key) { /* it is new, and must not borrow the caller's string */
        size_t size = strlen(key) + 1;
        struct map_item *item = memory_new(1, sizeof *item + size);
        *node = memcpy(item->key, key, size);
        map->count++;
    }
    return item_at(node);
}

void *string_map_get_or_create(struct string_map *map, const char *key, size_t size)
{
    struct map_item *item = string_map_put(map, key);
    if (!item->value)
        item->value = memory_new(1, size);
    return item->value;
}

void string_map_remove(struct string_map *map, const char *key)
{
    struct map_item *item = item_at(tfind(key, &map->root, compare));
    if (!item)
        return;
    tdelete(key, &map->root, compare);
    map->count--;
    free(item);
}

static _Thread_local struct map_item **next_item; /* twalk passes no context */

static void collect(const void *node, VISIT visit, int depth)
{
    (void)depth;
    if (visit == postorder || visit == leaf) /* these give an in-order walk */
        *next_item++ = item_at(node);
}

struct map_item **string_map_items(const struct string_map *map)
{
    struct map_item **items = next_item = memory_new(map->count + 1, sizeof *items);
    twalk(map->root, collect);
    return items;
}

static void free_nothing(void *key)
{
    (void)key;
}

void string_map_free(struct string_map *map, void (*free_value)(void *value))
{
    struct map_item **items = string_map_items(map);
    tdestroy(map->root, free_nothing);
    for (struct map_item **item = items; *item; item++) {
        if (free_value)
            free_value((*item)->value);
        free(*item);
    }
    free(items);
    *map = (struct string_map){0};
}

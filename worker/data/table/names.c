#include "worker/data/table/names.h"

#include "base/memory.h"

#include <ctype.h>
#include <jansson.h>
#include <string.h>
#include <unicase.h>
#include <uninorm.h>

/* A fast path, which saves a wide table's header the cost of Unicode. */
static bool is_ascii(const char *name)
{
    while (*name && isascii(*name))
        name++;
    return !*name;
}

char *name_normalize(const char *name)
{
    return is_ascii(name) ? string_copy(name)
                          : memory_require(u8_normalize(UNINORM_NFC, (const uint8_t *)name, strlen(name) + 1,
                                                        NULL, &(size_t){0}));
}

char *name_fold(const char *name)
{
    char *folded = is_ascii(name) ? string_copy(name)
                                  : memory_require(u8_casefold((const uint8_t *)name, strlen(name) + 1, NULL,
                                                               UNINORM_NFKC, NULL, &(size_t){0}));
    char *to = folded;
    for (const unsigned char *from = (const unsigned char *)folded; *from; from++)
        if (!isspace(from[0]) || !isspace(from[1]))
            *to++ = (char)(isspace(*from) ? ' ' : tolower(*from));
    *to = '\0';
    return folded;
}

const char *name_skip_comment_sign(const char *folded)
{
    return folded + strspn(folded, "# ");
}

void name_index_add(struct name_index *index, const char *name, size_t place)
{
    if (!index->places)
        index->places = memory_require(json_object());
    size_t stored = name_index_find(index, name) == NAME_ABSENT ? place : NAME_REPEATED;
    json_object_set_new_nocheck(index->places, name, json_integer((json_int_t)stored));
}

size_t name_index_find(const struct name_index *index, const char *name)
{
    const json_t *place = json_object_get(index->places, name);
    return place ? (size_t)json_integer_value(place) : NAME_ABSENT;
}

void name_index_free(struct name_index *index)
{
    json_decref(index->places);
    index->places = NULL;
}

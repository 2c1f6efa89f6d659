/* Names of columns, categories and labels, which people spell in more ways than one. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* Both take UTF-8, and the caller frees the result. */

/* With accents composed (NFC), so that names which look the same are equal. */
char *name_normalize(const char *name);

/* Equal for all names that differ only in letter case, in the form of a character, or in spacing. */
char *name_fold(const char *name);

/* A folded name without the "# " that numpy.savetxt puts before its header. Points into `folded`. */
const char *name_skip_comment_sign(const char *folded);

#define NAME_ABSENT SIZE_MAX
#define NAME_REPEATED (SIZE_MAX - 1)

/* A hash table from names to places in some list. A zeroed one is empty. */
struct name_index {
    struct json_t *places;
};

/* A name that is added twice has the place NAME_REPEATED. */
void name_index_add(struct name_index *index, const char *name, size_t place);

/* NAME_ABSENT if it was never added. */
size_t name_index_find(const struct name_index *index, const char *name);

void name_index_free(struct name_index *index);

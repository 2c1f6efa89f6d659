/* The Python that a command would use, over which its requirements are installed. */
#pragma once

#include <stdbool.h>

/* Whether its last part is a name such as python or python3.12. */
bool path_names_python(const char *path);

/* By our own folder and environment. `command` has NULL last. The caller frees the result, which is NULL if
 * there is no Python. */
char *base_python_choose(char *const *command);

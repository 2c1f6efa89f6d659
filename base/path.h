/* Paths: taking them apart, joining them, and finding troupe's own files. Nothing here changes the disk. */
#pragma once

#include <stdbool.h>

bool path_exists(const char *path);
bool path_is_folder(const char *path);

/* Whether both paths lead to the same file or folder. */
bool paths_are_same_file(const char *a, const char *b);

/* The rest of `path`, if its text begins with that folder; otherwise NULL. */
const char *path_below(const char *folder, const char *path);

/* Whether the absolute path, which need not exist, is that folder or lies below it, once links are followed.
 */
bool path_lies_within(const char *path, const char *folder);

/* Whether the path is relative and made only of plain names, and so stays inside any folder. */
bool path_is_confined(const char *path);

/* TMPDIR, or else /var/tmp, which unlike /tmp is seldom in memory and survives a reboot. */
const char *path_temporary(void);

/* The caller frees each result. */
char *path_join(const char *folder, const char *path); /* an absolute `path` ignores `folder` */
char *path_absolute(const char *path);
char *path_folder(const char *path);
char *path_of_program(void);
char *path_installed(const char *path);  /* under the install prefix: the folder above the program's */
char *path_in_library(const char *name); /* under the prefix's lib/troupe */

/* Says where the troupe command is, in a process that runs some other program. Keeps the pointer. */
void path_set_program(const char *path);

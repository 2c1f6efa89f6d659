/* How each of our processes begins and ends. */
#pragma once

#include "base/error.h"

/* Before any thread starts. */
void process_enter(void);

/* Prints the error, and returns the exit status. */
int process_leave(enum status status, struct error *err);

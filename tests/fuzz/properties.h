/* What must hold of each reader, whatever bytes it is given. libFuzzer and the seeded unit tests both
 * feed these. Each aborts if its property fails, and returns whether the input was accepted. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* A job that is accepted prints as text that is accepted and prints the same. */
bool job_holds(const unsigned char *bytes, size_t size);

/* Every element of an accepted file can be read, and a refusal has a reason. */
bool array_holds(const unsigned char *bytes, size_t size);
bool safetensors_holds(const unsigned char *bytes, size_t size);

/* The label is "kind". Training and a later reading give the same finite inputs. */
enum { TABLE_INPUTS = 5 };
bool table_holds(const unsigned char *bytes, size_t size);

/* List and Fetch: the calls that take files away. */
#pragma once

#include "scheduler/service/request.h"

extern const struct unary unary_list;
void accept_fetch(void *context, struct stream *stream, const void *detail);

/* Watch and Locate: the calls that make a client a subscriber of a job. */
#pragma once

#include "rpc/transport/stream.h"

void accept_watch(void *context, struct stream *stream, const void *detail);
void accept_locate(void *context, struct stream *stream, const void *detail);

/* Submit, whose submission may come in many parts. */
#pragma once

#include "rpc/transport/stream.h"

void accept_submit(void *context, struct stream *stream, const void *detail);

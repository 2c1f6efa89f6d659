/* Upload and ReturnFiles: the calls that bring files. */
#pragma once

#include "rpc/transport/stream.h"

void accept_upload(void *context, struct stream *stream, const void *detail);
void accept_return(void *context, struct stream *stream, const void *detail);

/* Upload: a client brings the files of a job that it is about to submit, each named by its SHA-256. */
#pragma once

#include "rpc/transport/stream.h"

void accept_upload(void *context, struct stream *stream, const void *detail);

/* ReturnFiles: a node brings what a job wrote in its working directory. The files are staged as they come,
 * and after the last batch they are moved into the job's results as one change. */
#pragma once

#include "rpc/transport/stream.h"

void accept_return(void *context, struct stream *stream, const void *detail);

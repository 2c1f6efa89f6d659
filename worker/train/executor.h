/* The actor that trains. rpc/proto/executor.proto describes its methods. */
#pragma once

#include <troupe/actor.h>

extern const troupe_plugin *const executor_class;

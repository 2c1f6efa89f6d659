/* The actor that trains. rpc/proto/executor.proto describes its methods. */
#pragma once

#include "worker/actor/actor.h"

extern const struct actor_class executor_class;

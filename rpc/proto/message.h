/* Small conveniences over protobuf-c. `message` is a pointer to any generated struct. */
#pragma once

#include "base/text.h"

#include <protobuf-c/protobuf-c.h>

/* An empty message on the heap. Whatever is put in it must come from malloc. */
void *message_create(const ProtobufCMessageDescriptor *descriptor) __attribute__((returns_nonnull));

/* Appends the encoding. */
void message_pack(const void *message, struct text *out);

/* NULL if the bytes are not such a message. */
void *message_unpack(const ProtobufCMessageDescriptor *descriptor, ProtobufCBinaryData bytes);

void *message_copy(const void *message);

/* Frees what the functions above return. Accepts NULL. */
void message_free(void *message);

/* Borrowed until the text next changes. */
ProtobufCBinaryData message_bytes(const struct text *text);

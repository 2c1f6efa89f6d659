/* Small conveniences over protobuf-c. `message` is a pointer to any generated struct. */
#pragma once

#include "base/memory.h"
#include "base/text.h"

#include <protobuf-c/protobuf-c.h>

/* As APPEND, for a repeated field that may have been unpacked, and so has no room to spare. */
#define MESSAGE_APPEND(message, field) \
    ((message)->field = \
         memory_resize((message)->field, ((message)->n_##field + 1) * sizeof *(message)->field), \
     &(message)->field[(message)->n_##field++])

/* An empty message on the heap. Whatever is put in it must come from malloc. */
void *message_create(const ProtobufCMessageDescriptor *descriptor) __attribute__((returns_nonnull));

/* Appends the encoding. */
void message_pack(const void *message, struct text *out);

/* NULL if the bytes are not such a message. */
void *message_unpack(const ProtobufCMessageDescriptor *descriptor, ProtobufCBinaryData bytes);

void *message_copy(const void *message);

/* Frees what the functions above return. Accepts NULL. */
void message_free(void *message);

/* Replaces a string field of such a message. Takes `string`. */
void message_set_string(char **field, char *string);

/* Borrowed until the text next changes. */
ProtobufCBinaryData message_bytes(const struct text *text);

/* Frees the items of a repeated field of messages, and leaves it empty. */
#define MESSAGE_CLEAR(message, field) \
    do { \
        while ((message)->n_##field > 0) \
            message_free((message)->field[--(message)->n_##field]); \
    } while (0)

#include "rpc/proto/message.h"

#include <stdlib.h>

void *message_create(const ProtobufCMessageDescriptor *descriptor)
{
    void *message = memory_new(1, descriptor->sizeof_message);
    protobuf_c_message_init(descriptor, message);
    return message;
}

void message_pack(const void *message, struct text *out)
{
    protobuf_c_message_pack(message, text_extend(out, protobuf_c_message_get_packed_size(message)));
}

void *message_unpack(const ProtobufCMessageDescriptor *descriptor, ProtobufCBinaryData bytes)
{
    return protobuf_c_message_unpack(descriptor, NULL, bytes.len, bytes.data);
}

void *message_copy(const void *message)
{
    struct text packed = {0};
    message_pack(message, &packed);
    void *copy = message_unpack(((const ProtobufCMessage *)message)->descriptor, message_bytes(&packed));
    text_free(&packed);
    return copy;
}

void message_free(void *message)
{
    protobuf_c_message_free_unpacked(message, NULL);
}

ProtobufCBinaryData message_bytes(const struct text *text)
{
    return (ProtobufCBinaryData){text->length, (uint8_t *)text->data};
}

void message_set_string(char **field, char *string)
{
    if (*field != protobuf_c_empty_string)
        free(*field);
    *field = string;
}

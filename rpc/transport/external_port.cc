/* This is what grpc++'s AddExternalConnectionAcceptor does. The class is in no installed header, so its
 * layout is declared here: see TcpServerFdHandler in gRPC's src/core/lib/iomgr/tcp_server.h. */
#include "rpc/transport/external_port.h"

struct external_port {
    virtual ~external_port() = default;
    virtual void handle(int listener, int fd, grpc_byte_buffer *already_read) = 0;
};

grpc_arg external_port_argument(external_port **out)
{
    static const grpc_arg_pointer_vtable unowned = {
        [](void *pointer) { return pointer; },
        [](void *) {},
        [](void *a, void *b) { return static_cast<int>(a > b) - static_cast<int>(a < b); },
    };
    grpc_arg argument{};
    argument.type = GRPC_ARG_POINTER;
    argument.key = const_cast<char *>(EXTERNAL_PORT);
    argument.value.pointer = {out, &unowned};
    return argument;
}

__attribute__((no_sanitize("vptr"))) void external_port_admit(external_port *port, int listener, int fd)
{
    port->handle(listener, fd, nullptr);
}

/* A port of a gRPC server whose connections someone else accepts. gRPC's C API has that only without TLS. */
#pragma once

#include <grpc/grpc.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The address to give grpc_server_add_http2_port. */
#define EXTERNAL_PORT "external:troupe"

struct external_port;

/* For grpc_server_create. Adding the port then sets *out, which lasts until the server shuts down. */
grpc_arg external_port_argument(struct external_port **out);

/* Takes `fd`, which must not block. */
void external_port_admit(struct external_port *port, int listener, int fd);

#ifdef __cplusplus
}
#endif

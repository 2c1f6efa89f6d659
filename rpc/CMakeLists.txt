find_program(PROTOC_C protoc-c REQUIRED)
find_path(PROTO_INCLUDE_DIR protobuf-c/protobuf-c.proto HINTS ${protobuf_c_INCLUDEDIR} REQUIRED)

set(generated ${PROJECT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})
foreach(name job executor scheduler)
  list(APPEND protos ${CMAKE_CURRENT_SOURCE_DIR}/proto/${name}.proto)
  list(APPEND proto_code ${generated}/rpc/proto/${name}.pb-c.c ${generated}/rpc/proto/${name}.pb-c.h)
endforeach()
add_custom_command(
  OUTPUT ${proto_code}
  COMMAND ${PROTOC_C} -I${PROJECT_SOURCE_DIR} -I${PROTO_INCLUDE_DIR} --c_out=${generated} ${protos}
  DEPENDS ${protos}
  VERBATIM)

troupe_library(proto SOURCES proto/message.c ${proto_code} USES base PkgConfig::protobuf_c)
target_include_directories(proto PUBLIC ${generated})

troupe_library(job
  SOURCES job/document.c job/faults.c job/keys.c job/node.c job/parse.c job/plugins.c job/sources.c job/values.c
          job/write.c
  USES proto PkgConfig::yaml)

troupe_library(transport
  SOURCES transport/channel.c transport/contact.c transport/loop.c transport/server.c transport/stream.c
  USES proto PkgConfig::grpc)

troupe_library(client SOURCES client/client.c USES transport)

# Up to protobuf-c 1.4 the plugin is a compiler too, named protoc-c. Later it needs protoc, which looks on PATH.
find_program(PROTOC_PLUGIN protoc-gen-c REQUIRED)
get_filename_component(beside_plugin ${PROTOC_PLUGIN} DIRECTORY)
find_program(PROTOC NAMES protoc-c protoc PATHS ${beside_plugin} NO_DEFAULT_PATH REQUIRED)
find_path(PROTO_INCLUDE_DIR protobuf-c/protobuf-c.proto HINTS ${protobuf_c_INCLUDEDIR} REQUIRED)

set(generated ${PROJECT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})
foreach(name actor checkpoint elastic executor files job owners scheduler store)
  list(APPEND protos ${CMAKE_CURRENT_SOURCE_DIR}/proto/${name}.proto)
  list(APPEND proto_code ${generated}/rpc/proto/${name}.pb-c.c ${generated}/rpc/proto/${name}.pb-c.h)
endforeach()
# protocol.pb describes the messages, for tests that make calls of their own.
add_custom_command(
  OUTPUT ${proto_code} ${generated}/protocol.pb
  COMMAND ${CMAKE_COMMAND} -E env PATH=${beside_plugin}
          ${PROTOC} -I${PROJECT_SOURCE_DIR} -I${PROTO_INCLUDE_DIR} --c_out=${generated}
          --descriptor_set_out=${generated}/protocol.pb --include_imports ${protos}
  DEPENDS ${protos}
  VERBATIM)

troupe_library(proto SOURCES proto/json.c proto/message.c ${proto_code} USES base PkgConfig::jansson PkgConfig::protobuf_c)
target_include_directories(proto PUBLIC ${generated})

troupe_library(job
  SOURCES job/diagnostics.c job/document.c job/env.c job/keys.c job/keywords.c job/lists.c job/manifest.c job/naming.c
          job/node.c job/outputs.c job/owner_settings.c job/parse.c job/paths.c job/plugins.c job/requirements.c
          job/resolve.c job/resources.c job/secrets.c job/sources.c job/values.c job/weights_files.c job/write.c
  USES proto Iconv::Iconv PkgConfig::jansson PkgConfig::xxhash PkgConfig::yaml)

troupe_library(transport
  SOURCES transport/acceptor.c transport/channel.c transport/contact.c transport/credentials.c
          transport/external_port.cc transport/frames.c transport/loop.c transport/reliable_stream.c transport/server.c
          transport/stream.c
  USES proto PkgConfig::crypto PkgConfig::grpc)

# Builds between two releases have one version, and may differ in their messages.
foreach(proto ${protos})
  file(SHA256 ${proto} digest)
  string(SHA256 protocol "${protocol}${digest}")
endforeach()
string(SUBSTRING ${protocol} 0 8 protocol)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${protos})
target_compile_definitions(transport PRIVATE PROTOCOL_DIGEST="${protocol}")

troupe_library(files
  SOURCES files/blobs.c files/chunks.c files/entry.c files/list_file.c files/receiver.c files/sender.c
  USES transport PkgConfig::crypto)

troupe_library(client
  SOURCES client/actor_link.c client/actors.c client/attach.c client/client.c client/cluster_file.c client/download.c
          client/exclusions.c client/fetch.c client/fetch_code.c client/followers.c client/inbox.c client/job_list.c
          client/library.c client/messenger.c client/outbox.c client/packing.c client/submit.c client/watch.c
  USES files job transport)

# What programs that use <troupe/cluster.h> link against.
add_library(troupe_client SHARED client/export.c)
target_link_libraries(troupe_client PRIVATE client)
if(NOT TROUPE_SANITIZE) # clang leaves its runtime to the program
  target_link_options(troupe_client PRIVATE LINKER:--no-undefined)
endif()
target_include_directories(troupe_client INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
set_target_properties(troupe_client PROPERTIES
  OUTPUT_NAME troupe SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

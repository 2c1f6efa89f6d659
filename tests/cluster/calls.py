"""Calls to a scheduler or an actor that troupe's own client would not make."""

import os
import re

import grpc
import yaml
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from harness import BUILD, PATIENCE

os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"  # or each command that a test starts waits for its threads

POOL = descriptor_pool.DescriptorPool()
for file in descriptor_pb2.FileDescriptorSet.FromString((BUILD / "generated/protocol.pb").read_bytes()).file:
    POOL.Add(file)

METHODS = POOL.FindServiceByName("troupe.v1.Scheduler").methods_by_name
ACTOR_METHODS = POOL.FindServiceByName("troupe.v1.ActorHost").methods_by_name


def message(name):
    return message_factory.GetMessageClass(POOL.FindMessageTypeByName(f"troupe.v1.{name}"))


class Refused(Exception):
    pass


class Server:
    def __init__(self, address, certificate, methods, release=""):
        options = [("grpc.ssl_target_name_override", "troupe"), ("grpc.enable_http_proxy", 0)]
        credentials = grpc.ssl_channel_credentials(certificate.encode())
        self.channel = grpc.secure_channel(address, credentials, options)
        self.methods, self.release = methods, release

    def call(self, token, name, /, **fields):
        """Sends one message, and returns the replies."""
        method = self.methods[name]
        request, reply = message(method.input_type.name), message(method.output_type.name)
        start = self.channel.stream_stream(
            f"/{method.containing_service.full_name}/{name}", request.SerializeToString, reply.FromString
        )
        headers = [("authorization", f"Bearer {token}"), ("troupe-release", self.release)]
        try:
            return list(start(iter([request(**fields)]), PATIENCE, headers))
        except grpc.RpcError as error:
            raise Refused(error.details()) from None

    def refusal(self, token, name, /, **fields):
        try:
            replies = self.call(token, name, **fields)
        except Refused as refused:
            return str(refused)
        raise AssertionError(f"{name} was answered: {replies}")

    def actor(self, location):
        return Server(location.address, location.certificate, ACTOR_METHODS, self.release)


def connect(cluster):
    contact = yaml.safe_load(cluster.file.read_text())
    server = Server(contact["address"], contact["certificate"], METHODS)
    server.release = re.search(r"the server release (\S+);", server.refusal(contact["token"], "Nodes"))[1]
    return server

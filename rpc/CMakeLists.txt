# What both ends of the RPCs in proto/ share.

find_package(gRPC CONFIG REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)

zerod_library(zerod_proto_convert HEADERS rpc SOURCES convert.cc DEPS zerod_core zerod_worker_proto)

zerod_library(zerod_rpc HEADERS rpc SOURCES endpoint.cc rpc.cc
  DEPS gRPC::grpc++ absl::status absl::statusor absl::strings absl::time OpenSSL::Crypto)

zerod_library(zerod_access SOURCES access.cc DEPS zerod_rpc OpenSSL::Crypto)

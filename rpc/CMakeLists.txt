# What both ends of the RPCs in proto/ share.

find_package(gRPC CONFIG REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)

zerod_library(zerod_rpc HEADERS rpc
  SOURCES access.cc convert.cc endpoint.cc rpc.cc tokens.cc
  DEPS zerod_core zerod_worker_proto absl::time gRPC::grpc++ OpenSSL::Crypto)

zerod_header_set(test INCLUDES <gmock/gmock.h> DEPS GTest::gmock)
zerod_header_set(torch_test INCLUDES <gmock/gmock.h> <torch/torch.h> DEPS GTest::gmock libtorch)

foreach(folder support engine models worker)
  add_subdirectory(${folder})
endforeach()
if(ZEROD_ENGINE_ONLY)
  return()
endif()

find_package(gRPC CONFIG REQUIRED)
zerod_header_set(rpc_test INCLUDES <gmock/gmock.h> ${ZEROD_RPC_INCLUDES}
  DEPS GTest::gmock gRPC::grpc++ protobuf::libprotobuf)

foreach(folder client core data host job scripts server storage)
  add_subdirectory(${folder})
endforeach()

# These are about the whole product. The others mirror the source.
foreach(folder architecture cluster compatibility crosscheck fuzz monitoring recovery sanitize soak
    store)
  add_subdirectory(${folder})
endforeach()

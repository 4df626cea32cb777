#include "engine/torch_compat/c10d.h"

#include <iostream>
#include <sstream>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "absl/cleanup/cleanup.h"

namespace zerod {

c10::intrusive_ptr<c10d::Backend> MakeGlooBackend(const c10::intrusive_ptr<c10d::Store>& store,
                                                  int rank, int size, const std::string& address,
                                                  std::chrono::milliseconds timeout) {
  using Group = c10d::ProcessGroupGloo;
  auto options =
      address.empty() ? Group::Options::create_default(timeout) : Group::Options::create(timeout);
  if (!address.empty()) options->devices = {Group::createDeviceForHostname(address)};
  options->threads = 1;

  // Gloo announces each connection on standard output, which is the program's own.
  std::ostringstream discarded;
  const absl::Cleanup restore = [out = std::cout.rdbuf(discarded.rdbuf())] {
    std::cout.rdbuf(out);
  };
  return c10::make_intrusive<Group>(store, rank, size, options);
}

}  // namespace zerod

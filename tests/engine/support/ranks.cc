#include "tests/engine/support/ranks.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <vector>

#include "engine/comm/communicator.h"
#include "engine/comm/gloo_transport.h"
#include "host/openmp.h"
#include "tests/engine/support/late_transport.h"
#include "tests/support/temp_dir.h"

namespace zerod {
namespace {

enum class Way { kSharedMemory, kGloo, kLate };

void Run(int size, Way way, const std::function<void(const World&)>& body) {
  constexpr const char* kNames[] = {"in shared memory", "on Gloo", "on the late transport"};
  SCOPED_TRACE(kNames[static_cast<int>(way)]);
  const TempDir dir;
  RunProcesses(size, [&](int rank) {
    std::unique_ptr<Transport> transport =
        ConnectGloo(c10::make_intrusive<c10d::FileStore>(dir / "store", size),
                    {.rank = rank,
                     .size = size,
                     .timeout = std::chrono::minutes(2),
                     .shared_memory = way == Way::kSharedMemory});
    if (way == Way::kLate) transport = MakeLate(std::move(transport));
    body(World(std::make_shared<Communicator>(std::move(transport)), rank));
  });
}

}  // namespace

void RunProcesses(int size, const std::function<void(int)>& body) {
  std::fflush(nullptr);
  std::vector<pid_t> children;
  for (int rank = 0; rank < size; ++rank) {
    const pid_t child = fork();
    ASSERT_GE(child, 0);
    if (child == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      SCOPED_TRACE(testing::Message() << "rank " << rank << " of " << size);
      at::set_num_threads(1);
      RemoveOpenMpRegistration(getpid());
      try {
        body(rank);
      } catch (const std::exception& error) {
        ADD_FAILURE() << error.what();
      }
      std::fflush(nullptr);
      _exit(testing::Test::HasFailure() ? 1 : 0);
    }
    children.push_back(child);
  }
  for (int rank = 0; rank < size; ++rank) {
    int status = -1;
    waitpid(children[rank], &status, 0);
    EXPECT_EQ(status, 0) << "the wait status of rank " << rank;
  }
}

void RunOnRanks(int size, const std::function<void(const World&)>& body) {
  Run(size, Way::kSharedMemory, body);
  if (size > 1 && !testing::Test::HasFailure()) Run(size, Way::kLate, body);
}

void RunOnGloo(int size, const std::function<void(const World&)>& body) {
  Run(size, Way::kGloo, body);
}

void RunOnLateTransport(int size, const std::function<void(const World&)>& body) {
  Run(size, Way::kLate, body);
}

testing::AssertionResult Near(const at::Tensor& actual, const at::Tensor& expected,
                              double tolerance) {
  if (!actual.defined() || !expected.defined() || actual.sizes() != expected.sizes()) {
    return testing::AssertionFailure() << "shapes " << actual.sizes() << ", " << expected.sizes();
  }
  if (actual.numel() == 0) return testing::AssertionSuccess();
  const at::Tensor wanted = expected.detach().to(at::kDouble);
  const auto error = ((actual.detach().to(at::kDouble) - wanted).abs() / wanted.abs().clamp_min(1))
                         .max()
                         .item<double>();
  if (error <= tolerance) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "off by " << error;
}

testing::AssertionResult Throws(const std::function<void()>& function,
                                std::initializer_list<std::string_view> parts) {
  try {
    function();
  } catch (const std::exception& error) {
    for (const std::string_view part : parts) {
      if (std::string_view(error.what()).find(part) == std::string_view::npos) {
        return testing::AssertionFailure() << "no '" << part << "' in: " << error.what();
      }
    }
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace zerod

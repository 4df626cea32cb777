// zerod/job.h: a rank's life under a coordinator. Here exceptions become a status.

#include "zerod/job.h"

#include <ATen/Parallel.h>

#include <fstream>
#include <iostream>
#include <new>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "worker/comm/check.h"
#include "worker/comm/communicator.h"
#include "worker/comm/gloo_transport.h"
#include "worker/engine/step_authority.h"
#include "worker/rank/coordinator_link.h"
#include "worker/rank/coordinator_store.h"

namespace zerod {
namespace {

class LinkAuthority : public StepAuthority {
 public:
  explicit LinkAuthority(CoordinatorLink& link) : link_(link) {}

  StepState Enlist(std::string_view config) override {
    ZEROD_REQUIRE(!std::exchange(enlisted_, true), "only one engine can report a job's steps");
    ZEROD_REQUIRE(config == link_.assignment().job.config_json,
                  "the engine that reports a job's steps must have the job's config");
    return link_.assignment().state;
  }

  StepDecision Decide(const StepReport& report) override {
    return ValueOrThrow(link_.ReportStep(report));
  }

 private:
  CoordinatorLink& link_;
  bool enlisted_ = false;
};

World Connect(CoordinatorLink& link) {
  const RankAssignment& assignment = link.assignment();
  // The coordinator finds lost and frozen ranks. A wait here may be as long as its own restart.
  const GlooOptions options{.rank = assignment.rank,
                            .size = assignment.world_size,
                            .loopback = assignment.loopback,
                            .timeout = std::chrono::days(20)};
  return {std::make_shared<Communicator>(
              ConnectGloo(c10::make_intrusive<CoordinatorStore>(link), options)),
          assignment.local_rank};
}

// Unlike getrusage(), this does not count what the parent held before exec.
int64_t PeakResidentBytes() {
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    std::string_view text = line;
    int64_t kibibytes = 0;
    if (absl::ConsumePrefix(&text, "VmHWM:") && absl::ConsumeSuffix(&text, "kB") &&
        absl::SimpleAtoi(text, &kibibytes)) {
      return kibibytes * 1024;
    }
  }
  return 0;
}

class LinkedJob : public Job {
 public:
  explicit LinkedJob(CoordinatorLink& link)
      : link_(link), world_(Connect(link)), authority_(std::make_shared<LinkAuthority>(link)) {}

  const World& world() const override { return world_; }
  const std::string& config() const override { return spec().config_json; }
  int64_t steps() const override { return spec().steps; }
  const std::string& out_dir() const override { return spec().out_dir; }
  std::shared_ptr<StepAuthority> coordinator() const override { return authority_; }
  void set_weights_hash(std::string hash) override { weights_hash_ = std::move(hash); }
  const JobSpec& spec() const override { return link_.assignment().job; }

  RankResult result() const { return {weights_hash_, PeakResidentBytes()}; }

 private:
  CoordinatorLink& link_;
  World world_;
  std::shared_ptr<StepAuthority> authority_;
  std::string weights_hash_;
};

absl::Status StatusOf(const std::function<void()>& function) {
  try {
    function();
    return absl::OkStatus();
  } catch (const UsageError& error) {
    return absl::InvalidArgumentError(error.what());
  } catch (const PeerLostError& error) {
    return absl::UnavailableError(error.what());
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("out of memory");
  } catch (const c10::Error& error) {
    std::cerr << error.what() << '\n';
    return absl::InternalError(error.what_without_backtrace());
  } catch (const std::exception& error) {
    return absl::InternalError(error.what());
  }
}

}  // namespace

int RunRank(const std::function<void(Job&)>& train) {
  const absl::StatusOr<std::unique_ptr<CoordinatorLink>> joined =
      CoordinatorLink::FromEnvironment();
  if (!joined.ok()) {
    std::cerr << "cannot join a job: " << joined.status().message() << '\n';
    return 2;
  }
  CoordinatorLink& link = **joined;
  at::set_num_threads(link.assignment().job.threads);

  // It outlives the report of a failure, so that the cause arrives before the peers' echo.
  std::optional<LinkedJob> job;
  const absl::Status status = StatusOf([&] {
    train(job.emplace(link));
    ThrowIfError(link.Finish(job->result()));
  });
  if (status.ok()) return 0;
  std::cerr << status.message() << '\n';
  link.Fail(status).IgnoreError();  // If the coordinator is gone, the log has it.
  return 1;
}

}  // namespace zerod

// zerod/job.h: a rank's life under a coordinator. Here exceptions become a status.

#include "zerod/job.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <unistd.h>

#include <iostream>
#include <new>
#include <utility>

#include "engine/check.h"
#include "engine/comm/communicator.h"
#include "engine/comm/connect.h"
#include "engine/device/device.h"
#include "host/gpu.h"
#include "host/host.h"
#include "host/openmp.h"
#include "job/prepare/program_query.h"
#include "rpc/conventions.h"
#include "worker/rank/job/coordinator_store.h"
#include "worker/rank/job/job_authority.h"
#include "worker/rank/link/coordinator_link.h"
#include "worker/rank/link/peer_address.h"

namespace zerod {
namespace {

// The worker shows a rank only its own GPU. If that has gone, it is no fault of the user's.
at::Device GivenDevice() try {
  return ChooseDevice(WorkersDevice());
} catch (const UsageError& error) {
  throw Error(error.what());
}

World JoinPeers(CoordinatorLink& link) {
  const RankAssignment& assignment = link.assignment();
  // The coordinator finds lost and frozen ranks. A wait here may be as long as its own restart.
  const GlooOptions options{.rank = assignment.rank,
                            .size = assignment.world_size,
                            .address = ValueOrThrow(ChoosePeerAddress(link)),
                            .timeout = std::chrono::days(20)};
  return {Connect(c10::make_intrusive<CoordinatorStore>(link),
                  {.host = options, .device = GivenDevice()}),
          assignment.local_rank};
}

class LinkedJob : public Job {
 public:
  explicit LinkedJob(CoordinatorLink& link)
      : link_(link), world_(JoinPeers(link)), authority_(std::make_shared<JobAuthority>(link)) {
    link_.ShowProgress([this] {
      Communicator::Progress progress = world_.communicator().progress();
      return RankProgress{progress.collectives, std::move(progress.label),
                          authority_->in_training_loop()};
    });
  }
  ~LinkedJob() override { link_.ShowProgress(nullptr); }

  const World& world() const override { return world_; }
  const std::string& config() const override { return spec().config_json; }
  int64_t steps() const override { return spec().steps; }
  const std::string& out_dir() const override { return spec().out_dir; }
  std::shared_ptr<StepAuthority> coordinator() const override { return authority_; }
  void set_weights_hash(std::string hash) override { weights_hash_ = std::move(hash); }
  std::string& user_state() override { return authority_->user_state(); }
  void RequireCurrent() const override { ThrowIfError(link_.CheckCurrent()); }
  void ReportEvaluation(int64_t step, double loss, int64_t targets) override {
    authority_->ReportEvaluation(step, loss, targets);
  }
  const JobSpec& spec() const override { return link_.assignment().job; }

  RankResult result() const { return {weights_hash_, PeakResidentBytes(), authority_->best()}; }

 private:
  CoordinatorLink& link_;
  World world_;
  std::shared_ptr<JobAuthority> authority_;
  std::string weights_hash_;
};

absl::Status StatusOf(const std::function<void()>& function) {
  try {
    function();
    return absl::OkStatus();
  } catch (const GenerationEnded&) {
    return absl::OkStatus();
  } catch (const DamagedCheckpointError& error) {
    return absl::DataLossError(error.what());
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
  if (PendingQuery()) {
    AnswerQuery({.gpus = ListGpus()});
    return 0;
  }
  const absl::StatusOr<std::unique_ptr<CoordinatorLink>> joined =
      CoordinatorLink::FromEnvironment();
  if (!joined.ok()) {
    std::cerr << "cannot join a job: " << joined.status().message() << '\n';
    return absl::IsPermissionDenied(joined.status()) ? kExitDeclined : 2;
  }
  CoordinatorLink& link = **joined;
  at::set_num_threads(link.assignment().job.threads);
  RemoveOpenMpRegistration(getpid());

  // It outlives the report of a failure, so that the cause arrives before the peers' errors.
  std::optional<LinkedJob> job;
  absl::Status status = StatusOf([&] {
    train(job.emplace(link));
    ThrowIfError(link.Finish(job->result()));
  });
  if (status.ok()) return 0;
  std::cerr << status.message() << '\n';
  // Whatever it has made LibTorch throw, this is the cause, and a new process may get over it.
  if (const auto sticky = job ? StickyError(job->world().device()) : std::nullopt) {
    status = absl::InternalError(c10::str("the GPU has failed: ", *sticky));
  }
  link.Fail(status).IgnoreError();  // If the coordinator is gone, the log has it.
  return 1;
}

}  // namespace zerod

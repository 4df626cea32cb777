#include "client/client.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/caller.h"
#include "core/status_macros.h"
#include "rpc/rpc.h"
#include "storage/safetensors.h"
#include "zerod/v1/control.grpc.pb.h"

namespace zerod {
namespace {

using Stub = v1::ControlService::Stub;
template <typename Request, typename Response>
using Method = grpc::Status (Stub::*)(grpc::ClientContext*, const Request&, Response*);

// For what takes as long as its files are large.
constexpr absl::Duration kNoLimit = absl::InfiniteDuration();

template <typename Request>
Request About(std::string_view job_id) {
  Request request;
  request.set_job_id(job_id);
  return request;
}

template <typename T>
std::vector<T> ToVector(const google::protobuf::RepeatedPtrField<T>& items) {
  return {items.begin(), items.end()};
}

template <typename Response, typename Take>
Caller::Outcome ReadAll(grpc::ClientContext& context,
                        const std::unique_ptr<grpc::ClientReader<Response>>& stream,
                        const Take& take) {
  Caller::Outcome outcome;
  for (Response response; stream->Read(&response);) {
    if (outcome.final) continue;
    outcome.advanced = true;
    outcome.status = take(response);
    outcome.final = !outcome.status.ok();
    if (outcome.final) context.TryCancel();
  }
  outcome.status.Update(FromGrpc(stream->Finish()));
  return outcome;
}

class GrpcClient final : public Client {
 public:
  GrpcClient(const Connection& connection, const std::string& address, ClientOptions options)
      : options_(std::move(options)), connection_(connection), caller_(connection, address) {}

  absl::StatusOr<v1::Job> Submit(v1::SubmitJobRequest request) override {
    if (request.request_id().empty()) {
      ZEROD_ASSIGN_OR_RETURN(*request.mutable_request_id(), RandomToken());
    }
    ZEROD_ASSIGN_OR_RETURN(const auto response, Call(&Stub::SubmitJob, request));
    return response.job();
  }

  absl::StatusOr<v1::Job> Get(std::string_view job_id) override {
    ZEROD_ASSIGN_OR_RETURN(const auto response,
                           Call(&Stub::GetJob, About<v1::GetJobRequest>(job_id)));
    return response.job();
  }

  absl::StatusOr<std::vector<v1::Job>> ListJobs(bool only_active, int64_t most) override {
    v1::ListJobsRequest request;
    request.set_only_active(only_active);
    return FindJobs(request, most);
  }

  absl::StatusOr<std::vector<v1::Job>> FindJobs(const v1::ListJobsRequest& filter,
                                                int64_t most) override {
    constexpr int64_t kPage = 100;
    std::vector<v1::Job> jobs;
    v1::ListJobsRequest request = filter;
    while (std::ssize(jobs) < most) {
      request.set_page_size(static_cast<int>(std::min<int64_t>(most - std::ssize(jobs), kPage)));
      ZEROD_ASSIGN_OR_RETURN(const auto page, Call(&Stub::ListJobs, request));
      jobs.insert(jobs.end(), page.jobs().begin(), page.jobs().end());
      if (page.next_page_token().empty()) break;
      request.set_page_token(page.next_page_token());
    }
    return jobs;
  }

  absl::StatusOr<v1::JobStatus> Watch(const Place& start, const Watcher& watcher) override {
    Place position = start;
    // The stream has no deadline, so this is what finds a coordinator that is down or silent.
    ZEROD_ASSIGN_OR_RETURN(const v1::Job job, Get(position.job_id));
    position.job_id = job.id();  // A name may come to mean another job.
    v1::JobStatus last;
    const auto take = [&](const v1::WatchJobResponse& news) {
      position.Advance(news);
      if (news.has_status()) last = news.status();
      return watcher(news);
    };
    ZEROD_RETURN_IF_ERROR(caller_.CallWithRetries(
        kNoLimit, options_.watch_patience, [&](grpc::ClientContext& context) {
          auto request = About<v1::WatchJobRequest>(position.job_id);
          request.set_after_step(position.after_step);
          request.set_after_event(position.after_event);
          Caller::Outcome outcome = ReadAll(context, NewStub().WatchJob(&context, request), take);
          if (options_.on_lost && outcome.advanced && !outcome.final && !outcome.status.ok() &&
              Sleep(absl::ZeroDuration()).ok()) {
            options_.on_lost(outcome.status);
          }
          return outcome;
        }));
    return last;
  }

  absl::StatusOr<v1::JobStatus> Save(std::string_view job_id) override {
    return Steer(&Stub::SaveJob, About<v1::SaveJobRequest>(job_id));
  }

  absl::StatusOr<v1::JobStatus> Resize(std::string_view job_id, int workers,
                                       int min_workers) override {
    auto request = About<v1::ResizeJobRequest>(job_id);
    request.set_workers(workers);
    request.set_min_workers(min_workers);
    return Steer(&Stub::ResizeJob, request);
  }

  absl::StatusOr<v1::JobStatus> Pause(std::string_view job_id) override {
    return Steer(&Stub::PauseJob, About<v1::PauseJobRequest>(job_id));
  }

  absl::StatusOr<v1::JobStatus> Resume(std::string_view job_id) override {
    return Steer(&Stub::ResumeJob, About<v1::ResumeJobRequest>(job_id));
  }

  absl::StatusOr<v1::JobStatus> Cancel(std::string_view job_id) override {
    return Steer(&Stub::CancelJob, About<v1::CancelJobRequest>(job_id));
  }

  absl::StatusOr<int64_t> SetLearningRate(std::string_view job_id,
                                          std::optional<double> lr) override {
    auto request = About<v1::SetLearningRateRequest>(job_id);
    if (lr) {
      request.set_lr(*lr);
    } else {
      request.set_follow_schedule(true);
    }
    ZEROD_ASSIGN_OR_RETURN(const auto response, Call(&Stub::SetLearningRate, request));
    return response.step();
  }

  absl::StatusOr<std::vector<v1::Checkpoint>> ListCheckpoints(std::string_view job_id) override {
    ZEROD_ASSIGN_OR_RETURN(const auto response,
                           Call(&Stub::ListCheckpoints, About<v1::ListCheckpointsRequest>(job_id)));
    return ToVector(response.checkpoints());
  }

  absl::Status DeleteCheckpoint(std::string_view job_id, std::string_view tag) override {
    auto request = About<v1::DeleteCheckpointRequest>(job_id);
    request.set_tag(tag);
    return CallOnce(&Stub::DeleteCheckpoint, request, kNoLimit).status();
  }

  absl::StatusOr<v1::ExportCheckpointResponse> ExportCheckpoint(
      const v1::ExportCheckpointRequest& request) override {
    return CallOnce(&Stub::ExportCheckpoint, request, kNoLimit);
  }

  absl::StatusOr<std::vector<v1::Worker>> ListWorkers() override {
    ZEROD_ASSIGN_OR_RETURN(const auto response, Call(&Stub::ListWorkers, v1::ListWorkersRequest()));
    return ToVector(response.workers());
  }

  absl::Status Drain(std::string_view worker) override {
    v1::DrainWorkerRequest request;
    request.set_name(worker);
    // A late repeat might hit the worker's successor.
    return CallOnce(&Stub::DrainWorker, request, options_.deadline).status();
  }

  absl::Status ReadLog(v1::ReadLogRequest& request, const ByteSink& sink) override {
    return ReadBytes(&Stub::ReadLog, request, sink);
  }

  absl::StatusOr<std::vector<v1::FileInfo>> ListFiles(std::string_view job_id,
                                                      std::string_view path) override {
    auto request = About<v1::ListFilesRequest>(job_id);
    request.set_path(path);
    ZEROD_ASSIGN_OR_RETURN(const auto response, Call(&Stub::ListFiles, request));
    return ToVector(response.files());
  }

  absl::Status ReadFile(std::string_view job_id, std::string_view path,
                        const ByteSink& sink) override {
    auto request = About<v1::ReadFileRequest>(job_id);
    request.set_path(path);
    return ReadBytes(&Stub::ReadFile, request, sink);
  }

  absl::Status GetParameter(std::string_view job_id, std::string_view name,
                            const TensorSink& sink) override {
    auto request = About<v1::GetParameterRequest>(job_id);
    request.set_name(name);
    std::optional<v1::TensorInfo> tensor;
    int64_t missing = 0;
    const auto take = [&](const v1::GetParameterResponse& response) {
      if (!tensor) {
        tensor = response.tensor();
        missing = ElementBytes(tensor->dtype());
        for (const int64_t length : tensor->shape()) missing *= length;
        ZEROD_RETURN_IF_ERROR(sink(*tensor, ""));
      }
      missing -= std::ssize(response.data());
      return sink(*tensor, response.data());
    };
    ZEROD_RETURN_IF_ERROR(
        caller_.CallWithRetries(kNoLimit, options_.patience, [&](grpc::ClientContext& context) {
          Caller::Outcome outcome =
              ReadAll(context, NewStub().GetParameter(&context, request), take);
          outcome.final = outcome.advanced;  // A repeat would bring the rest of another step's.
          return outcome;
        }));
    if (tensor && missing == 0) return absl::OkStatus();
    return absl::DataLossError(absl::StrCat("the bytes of ", name, " do not fit its shape"));
  }

  absl::Status Delete(std::string_view job_id, bool files) override {
    auto request = About<v1::DeleteJobRequest>(job_id);
    request.set_files(files);
    return CallOnce(&Stub::DeleteJob, request, kNoLimit).status();
  }

  absl::StatusOr<std::string> AddUser(std::string_view name, v1::UserRole role) override {
    v1::AddUserRequest request;
    request.set_name(name);
    request.set_role(role);
    ZEROD_ASSIGN_OR_RETURN(const auto response,
                           CallOnce(&Stub::AddUser, request, options_.deadline));
    return response.token();
  }

  absl::Status RemoveUser(std::string_view name) override {
    v1::RemoveUserRequest request;
    request.set_name(name);
    return CallOnce(&Stub::RemoveUser, request, options_.deadline).status();
  }

  absl::StatusOr<std::vector<v1::User>> ListUsers() override {
    ZEROD_ASSIGN_OR_RETURN(const auto response, Call(&Stub::ListUsers, v1::ListUsersRequest()));
    return ToVector(response.users());
  }

  absl::Status BackUp(const BackupSink& sink) override {
    return caller_.CallWithRetries(kNoLimit, options_.patience, [&](grpc::ClientContext& context) {
      Caller::Outcome outcome = ReadAll(context, NewStub().BackUp(&context, {}), sink);
      outcome.final = outcome.advanced;  // A repeat would be of another moment.
      return outcome;
    });
  }

  absl::Status Sleep(absl::Duration duration) override { return caller_.Sleep(duration); }
  void Interrupt() override { caller_.Interrupt(); }

 private:
  template <typename Request, typename Response>
  absl::StatusOr<Response> Send(Method<Request, Response> method, const Request& request,
                                absl::Duration deadline, bool once) {
    Response response;
    ZEROD_RETURN_IF_ERROR(
        caller_.CallWithRetries(deadline, options_.patience, [&](grpc::ClientContext& context) {
          return Caller::Outcome{FromGrpc((NewStub().*method)(&context, request, &response)), once};
        }));
    return response;
  }

  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(Method<Request, Response> method, const Request& request) {
    return Send(method, request, options_.deadline, /*once=*/false);
  }

  // For a call that is not safe to repeat. A harmless one waits for the coordinator first.
  template <typename Request, typename Response>
  absl::StatusOr<Response> CallOnce(Method<Request, Response> method, const Request& request,
                                    absl::Duration deadline) {
    ZEROD_RETURN_IF_ERROR(ListJobs(/*only_active=*/false, 1).status());
    return Send(method, request, deadline, /*once=*/true);
  }

  template <typename Request, typename Response>
  absl::StatusOr<v1::JobStatus> Steer(Method<Request, Response> method, const Request& request) {
    ZEROD_ASSIGN_OR_RETURN(const Response response, Call(method, request));
    return response.status();
  }

  template <typename Request, typename Response>
  absl::Status ReadBytes(std::unique_ptr<grpc::ClientReader<Response>> (Stub::*method)(
                             grpc::ClientContext*, const Request&),
                         Request& request, const ByteSink& sink) {
    // Aborted: the worker that was reading is lost, and another may go on.
    constexpr int kMostWorkers = 3;
    absl::Status status = absl::AbortedError("");
    for (int i = 0; i < kMostWorkers && absl::IsAborted(status); ++i) {
      absl::Status taken;
      status =
          caller_.CallWithRetries(kNoLimit, options_.patience, [&](grpc::ClientContext& context) {
            const int64_t before = request.offset();
            Caller::Outcome outcome = ReadAll(
                context, (NewStub().*method)(&context, request), [&](const Response& response) {
                  request.set_offset(response.offset() + std::ssize(response.data()));
                  taken = sink(response.data());
                  return taken;
                });
            outcome.advanced = request.offset() != before;
            return outcome;
          });
      ZEROD_RETURN_IF_ERROR(taken);
    }
    return status;
  }

  Stub NewStub() const { return Stub(connection_.channel()); }

  const ClientOptions options_;
  const Connection connection_;
  Caller caller_;
};

absl::Status Missing() { return absl::UnimplementedError("this client does not have that call"); }

}  // namespace

absl::StatusOr<std::vector<v1::Job>> Client::FindJobs(const v1::ListJobsRequest&, int64_t) {
  return Missing();
}
absl::Status Client::Delete(std::string_view, bool) { return Missing(); }
absl::StatusOr<std::string> Client::AddUser(std::string_view, v1::UserRole) { return Missing(); }
absl::Status Client::RemoveUser(std::string_view) { return Missing(); }
absl::StatusOr<std::vector<v1::User>> Client::ListUsers() { return Missing(); }
absl::Status Client::BackUp(const BackupSink&) { return Missing(); }

Client::Place Client::Place::Now(std::string job_id, const v1::JobStatus& status) {
  return {std::move(job_id), status.step_state().step(), status.events()};
}

void Client::Place::Advance(const v1::WatchJobResponse& news) {
  for (const v1::JobEvent& event : news.events()) {
    after_event = event.number();
    if (event.kind() != v1::JOB_EVENT_KIND_WENT_BACK) continue;
    after_step = std::min(after_step, event.step());
  }
  if (!news.steps().empty()) after_step = news.steps().rbegin()->decision().next().step();
}

absl::StatusOr<std::unique_ptr<Client>> Client::Connect(const Endpoint& coordinator,
                                                        ClientOptions options) {
  ZEROD_ASSIGN_OR_RETURN(const Connection connection, Connection::Open(coordinator));
  return std::make_unique<GrpcClient>(connection, coordinator.address, std::move(options));
}

}  // namespace zerod

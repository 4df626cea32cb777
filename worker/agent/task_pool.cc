#include "worker/agent/task_pool.h"

#include <sys/mman.h>

#include <cerrno>
#include <csignal>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "core/status_macros.h"
#include "host/subprocess.h"
#include "rpc/tokens.h"
#include "storage/descriptor.h"
#include "worker/link/task_channel.h"
#include "worker/tasks/run_task.h"

namespace zerod {
namespace {

// For a task that is withdrawn to remove what it has half written.
constexpr absl::Duration kGrace = absl::Seconds(3);

// Empty for a read, since following the worker's log would otherwise feed it.
std::string Describe(const v1::Task& task) {
  if (task.has_prepare()) return "preparing job " + task.prepare().job_id();
  if (task.has_export_checkpoint()) return "exporting " + task.export_checkpoint().checkpoint();
  if (task.has_delete_checkpoint()) return "deleting " + task.delete_checkpoint().checkpoint();
  if (task.has_purge()) return "deleting the files in " + task.folder().dir();
  return "";
}

}  // namespace

// Sees one task through, on a thread that nobody joins: a process that is stuck in a dead file
// system cannot even be killed.
class TaskPool::Attendant {
 public:
  Attendant(Options options, v1::Task task)
      : options_(std::move(options)),
        task_(std::move(task)),
        channel_(options_.connection, task_.id()) {}

  void Run() {
    const absl::Status status = RunProcess();
    if (status.ok()) return;
    options_.log->Line(status.message());
    channel_.Finish(status).IgnoreError();
  }

  void Withdraw() {
    Wake();
    channel_.Cancel();
  }

 private:
  void Wake() {
    const absl::MutexLock lock(mutex_);
    awake_ = true;
  }

  // An error if the process cannot have told the coordinator how the task ended.
  absl::Status RunProcess() {
    const Descriptor file(memfd_create("task", MFD_CLOEXEC));
    if (!file.valid() || !task_.SerializeToFileDescriptor(file.get())) {
      return absl::ErrnoToStatus(errno, "cannot start a task");
    }
    const int log = options_.log->descriptor();
    // This very program, even if its file has been replaced since.
    SubprocessOptions launch{.argv = {"/proc/self/exe", kRunTaskFlag, absl::StrCat(file.get()),
                                      absl::StrCat(log), options_.rank_program},
                             .environment = options_.environment,
                             .own_process_group = true,
                             .descriptors = {file.get(), log},
                             .on_exit = [this](const ExitStatus&) { Wake(); }};
    std::string& token = launch.environment.at(kTokenVariable);
    token = DeriveToken(token, TaskScope(task_.id()));
    ZEROD_ASSIGN_OR_RETURN(const std::unique_ptr<Subprocess> process,
                           Subprocess::Start(std::move(launch)));
    const std::string what = Describe(task_);
    if (!what.empty()) options_.log->Line(absl::StrCat(what, " in process ", process->pid()));
    {
      const absl::MutexLock lock(mutex_, absl::Condition(&awake_));
    }
    const std::optional<ExitStatus> exit = process->Wait(absl::ZeroDuration());
    if (!exit) {
      process->Signal(SIGTERM);
      process->Wait(kGrace);
    }
    if (!exit || (exit->code == 0 && exit->signal == 0)) return absl::OkStatus();
    return absl::InternalError(
        absl::StrCat("the process ", what.empty() ? "reading files" : what, " ", exit->Describe(),
                     exit->signal == SIGKILL ? ", perhaps because memory ran out" : ""));
  }

  const Options options_;
  const v1::Task task_;
  TaskChannel channel_;
  absl::Mutex mutex_;
  bool awake_ ABSL_GUARDED_BY(mutex_) = false;  // The process has ended, or is to.
};

void TaskPool::Follow(const google::protobuf::RepeatedPtrField<v1::Task>& tasks) {
  std::map<uint64_t, std::shared_ptr<Attendant>> listed;
  for (const v1::Task& task : tasks) {
    if (listed.insert(listed_.extract(task.id())).inserted) continue;
    const auto attendant = listed[task.id()] = std::make_shared<Attendant>(options_, task);
    std::thread([attendant] { attendant->Run(); }).detach();
  }
  for (const auto& [id, attendant] : listed_) attendant->Withdraw();
  listed_ = std::move(listed);
}

}  // namespace zerod

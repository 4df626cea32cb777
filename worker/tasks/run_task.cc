#include "worker/tasks/run_task.h"

#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <exception>
#include <optional>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "core/status_macros.h"
#include "host/environment.h"
#include "host/sandbox/confine.h"
#include "worker/tasks/tasks.h"

namespace zerod {
namespace {

absl::Status Dispatch(const v1::Task& task, TaskContext& context) try {
  if (task.has_prepare()) return Prepare(task.prepare(), context);
  ZEROD_RETURN_IF_ERROR(context.Decline(Confine(context.roots)));
  ZEROD_RETURN_IF_ERROR(CheckFolder(task.folder(), context));
  if (task.has_export_checkpoint()) return Export(task.export_checkpoint(), context);
  if (task.has_delete_checkpoint()) return Delete(task.delete_checkpoint(), context);
  if (task.has_sweep()) return Sweep(task.folder(), context);
  if (task.has_purge()) return Purge(task.folder(), task.purge(), context);
  if (task.has_read() || task.has_list()) {
    ZEROD_RETURN_IF_ERROR(task.has_read() ? Read(task.read(), context)
                                          : List(task.list(), context));
    return CheckFolder(task.folder(), context);  // A job may have begun there meanwhile.
  }
  return context.Decline(absl::UnimplementedError("the worker is too old for this task"));
} catch (const std::exception& error) {
  return absl::InternalError(error.what());
}

absl::Status RunAndReport(std::string_view task_file, std::string_view worker_log,
                          const std::string& rank_program) {
  v1::Task task;
  int file = -1;
  int log = -1;
  const std::optional<std::string> address = FindVariable(kCoordinatorVariable);
  if (!absl::SimpleAtoi(task_file, &file) || !absl::SimpleAtoi(worker_log, &log) || !address ||
      lseek(file, 0, SEEK_SET) != 0 || !task.ParseFromFileDescriptor(file)) {
    return absl::InvalidArgumentError("only a worker starts a task");
  }
  ZEROD_ASSIGN_OR_RETURN(const Endpoint endpoint, EndpointFromEnvironment(*address));
  const Roots roots = Roots::FromEnvironment();
  if (task.has_prepare()) SettleHubEnvironment(task.prepare(), roots);
  StopSignals& signals = StopSignals::Install({SIGTERM});
  ZEROD_ASSIGN_OR_RETURN(Connection connection, Connection::Open(endpoint));
  TaskChannel channel(std::move(connection), task.id());
  TaskContext context{roots, channel, signals, rank_program, log};
  const absl::Status outcome = Dispatch(task, context);
  return channel.Finish(outcome, std::move(context.result));
}

}  // namespace

int RunTask(std::string_view task_file, std::string_view worker_log,
            const std::string& rank_program) {
  prctl(PR_SET_NAME, "zerod-task");
  const absl::Status status = RunAndReport(task_file, worker_log, rank_program);
  if (!status.ok()) absl::FPrintF(stderr, "%s\n", status.message());
  return status.ok() ? 0 : 1;
}

}  // namespace zerod

// A task's process: `zerod-worker --run-task TASK LOG RANK_PROGRAM`, which only a worker starts.

#ifndef ZEROD_WORKER_TASKS_RUN_TASK_H_
#define ZEROD_WORKER_TASKS_RUN_TASK_H_

#include <string>
#include <string_view>

namespace zerod {

inline constexpr char kRunTaskFlag[] = "--run-task";

// The first two are open descriptors: of a serialized v1::Task, and of the worker's log. Returns
// the exit status, which is 0 if the coordinator has heard how the task ended, well or badly.
// SIGTERM withdraws the task.
int RunTask(std::string_view task_file, std::string_view worker_log,
            const std::string& rank_program);

}  // namespace zerod

#endif  // ZEROD_WORKER_TASKS_RUN_TASK_H_

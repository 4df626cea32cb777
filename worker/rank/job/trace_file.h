// `zerod train --trace FILE`: the ranks' timelines in Chrome's JSON trace format, which Perfetto
// opens. The file is whole after each step. A generation adds to it, so a step that was done again
// shows twice.

#ifndef ZEROD_WORKER_RANK_JOB_TRACE_FILE_H_
#define ZEROD_WORKER_RANK_JOB_TRACE_FILE_H_

#include <cstdint>
#include <filesystem>
#include <fstream>

#include "engine/comm/communicator.h"

namespace zerod {

class TraceFile {
 public:
  // Starts the rank's timeline. Rank 0 opens the file, and empties it unless the job `resumes`.
  // Throws a UsageError if it cannot.
  TraceFile(const std::filesystem::path& path, Communicator& communicator, bool resumes);

  // Collective. Writes what has happened since the last call. A write that fails is logged, and
  // ends the trace but not the job.
  void EndStep(int64_t step);

 private:
  Communicator& communicator_;
  std::filesystem::path path_;
  std::fstream file_;
  bool is_empty_ = true;
};

}  // namespace zerod

#endif  // ZEROD_WORKER_RANK_JOB_TRACE_FILE_H_

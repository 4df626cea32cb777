// How a worker learns what a rank program has registered: it runs the program with a variable
// set, and reads its answer. Nothing here needs LibTorch.

#ifndef ZEROD_JOB_PREPARE_PROGRAM_QUERY_H_
#define ZEROD_JOB_PREPARE_PROGRAM_QUERY_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "host/gpu.h"

namespace zerod {

struct Catalog {
  struct Opened {
    int64_t rows = 0;
    std::string version;
  };

  GpuList gpus;  // That it can use on this host.
  // Both are empty for a program that has a loop of its own, as zerod-rank does.
  std::vector<std::string> models;
  std::vector<std::string> data;
  std::map<std::string, Opened> opened;  // Those that were asked for, if the program has them.
};

// Runs `program`, with `environment` on top of this process's. Opening data may take any time, but
// with nothing to open, a program that has not answered in two minutes is an error.
absl::StatusOr<Catalog> QueryProgram(const std::string& program,
                                     const std::vector<std::string>& data_to_open,
                                     std::map<std::string, std::string> environment = {});

// The program's side. Nothing unless it was started to answer.
std::optional<std::vector<std::string>> PendingQuery();
void AnswerQuery(const Catalog& catalog);

}  // namespace zerod

#endif  // ZEROD_JOB_PREPARE_PROGRAM_QUERY_H_

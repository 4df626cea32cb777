#include <gmock/gmock.h>

#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <string>

#include "tests/worker/rank/tiny_job.h"

namespace zerod {
namespace {

using nlohmann::json;
using testing::HasSubstr;

constexpr char kTraceConfig[] = R"("train_batch_size": 2, "train_micro_batch_size_per_gpu": 1)";

TEST(Trace, HasEachKindOfEventForEachWorkerAndStepAcrossAResume) {
  TinyJob job(ModelFixture::Llama());
  const std::filesystem::path file = job.next_out() / "traces/all.json";
  const std::string flags = "--workers 2 --stage 3 --trace " + file.native() + " --steps ";
  job.Run(kTraceConfig, flags + "2");
  job.ReuseOut();
  job.Run(kTraceConfig, flags + "3");

  const json trace = json::parse(std::ifstream(file));
  std::map<int, std::string> workers;
  std::map<std::pair<int, int>, std::multiset<std::string>> seen;  // By process and step.
  std::map<int, int64_t> lane_ends;
  for (const json& event : trace.at("traceEvents")) {
    if (event["name"] == "process_name") workers[event["pid"]] = event["args"]["name"];
    if (event["ph"] == "M") continue;
    seen[{event["pid"], event["args"]["step"]}].insert(
        absl::StrCat(event["cat"].get<std::string>(), ": ", event["name"].get<std::string>()));
    if (event["cat"] != "collective") continue;
    EXPECT_GE(event["ts"], lane_ends[event["tid"]]) << "collectives overlap on one track";
    lane_ends[event["tid"]] = event["ts"].get<int64_t>() + event["dur"].get<int64_t>();
  }
  EXPECT_EQ(workers, (std::map<int, std::string>{{1, "worker 0"}, {2, "worker 1"}}));
  EXPECT_EQ(seen.size(), 2 * 3);
  for (const auto& [where, names] : seen) {
    for (const char* name : {"compute: forward", "compute: model.layers.0", "compute: backward",
                             "compute: update", "coordinator: report the step"}) {
      EXPECT_EQ(names.count(name), 1) << name;
    }
    EXPECT_THAT(names, testing::Contains(HasSubstr("collective: reduce the gradients of model")));
    EXPECT_THAT(names, testing::Contains(HasSubstr("wait: wait to gather the weights of model")));
  }
}

TEST(Trace, AFileThatCannotBeWrittenIsBadInput) {
  TinyJob job(ModelFixture::Llama());
  const TrainRun run =
      job.Try(kTraceConfig, "--workers 1 --steps 1 --trace " + job.model_dir().native());
  EXPECT_EQ(run.exit_code, 2);
  EXPECT_THAT(run.output(), HasSubstr("--trace " + job.model_dir().native() + ": Is a directory"));
}

}  // namespace
}  // namespace zerod

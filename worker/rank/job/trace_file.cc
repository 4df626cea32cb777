#include "worker/rank/job/trace_file.h"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <iostream>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "engine/check.h"

namespace zerod {
namespace {

using nlohmann::json;

constexpr std::string_view kStart = "{\"traceEvents\": [\n";
constexpr std::string_view kEnd = "\n]}\n";
constexpr int kTracksOfAWorker = 10000;
constexpr const char* kCategories[] = {"compute", "collective", "wait", "coordinator"};

// A trace that was cut off in a write has no such end, and is begun anew.
bool IsWhole(std::fstream& file) {
  std::string end(kEnd.size(), '\0');
  file.seekg(-std::ssize(kEnd), std::ios::end).read(end.data(), std::ssize(end));
  return file.good() && end == kEnd;
}

// Events of one track must nest, and collectives overlap. `lanes` has when each is free again.
int TakeLane(std::vector<absl::Time>& lanes, absl::Time begin, absl::Time end) {
  auto lane = std::ranges::find_if(lanes, [&](absl::Time free) { return free <= begin; });
  if (lane == lanes.end()) lane = lanes.emplace(lane);
  *lane = end;
  return static_cast<int>(lane - lanes.begin());
}

}  // namespace

TraceFile::TraceFile(const std::filesystem::path& path, Communicator& communicator, bool resumes)
    : communicator_(communicator), path_(path) {
  communicator.timeline().Enable();
  if (communicator.rank() != 0) return;
  std::error_code shown_by_the_open;
  std::filesystem::create_directories(path.parent_path(), shown_by_the_open);
  if (resumes) file_.open(path, std::ios::in | std::ios::out);
  is_empty_ = !IsWhole(file_);
  if (is_empty_) file_ = std::fstream(path, std::ios::out | std::ios::trunc);
  ZEROD_REQUIRE(file_.is_open(), "--trace ", path.string(), ": ", std::strerror(errno));
}

void TraceFile::EndStep(int64_t step) {
  const int rank = communicator_.rank();
  std::string own;
  const auto add = [&](int track, json event) {
    event["pid"] = rank + 1;  // Perfetto takes 0 for the idle task.
    event["tid"] = (rank + 1) * kTracksOfAWorker + track;
    absl::StrAppend(&own, own.empty() ? "" : ",\n",
                    event.dump(-1, ' ', false, json::error_handler_t::replace));
  };
  const auto set_name = [&](int track, const char* of, const std::string& name) {
    add(track, {{"ph", "M"}, {"name", of}, {"args", {{"name", name}}}});
  };
  std::vector<absl::Time> lanes;
  for (const auto& [kind, name, begin, end] : communicator_.timeline().Take()) {
    add(kind == Timeline::Kind::kCollective ? 1 + TakeLane(lanes, begin, end) : 0,
        {{"ph", "X"},
         {"cat", kCategories[static_cast<int>(kind)]},
         {"name", name},
         {"ts", absl::ToUnixMicros(begin)},
         {"dur", absl::ToUnixMicros(end) - absl::ToUnixMicros(begin)},
         {"args", {{"step", step}}}});
  }
  set_name(0, "process_name", absl::StrCat("worker ", rank));
  for (int track = 0; track <= std::ssize(lanes); ++track) {
    set_name(track, "thread_name", track == 0 ? "training" : "collectives");
  }

  const std::string all = absl::StrJoin(communicator_.GatherStrings("share the trace", own), ",\n");
  if (!file_.is_open()) return;
  if (!is_empty_) file_.seekp(-std::ssize(kEnd), std::ios::end);
  file_ << (std::exchange(is_empty_, false) ? kStart : ",\n") << all << kEnd << std::flush;
  if (file_.good()) return;
  std::cerr << absl::StrCat("the trace ends at step ", step, ": ", path_.string(), ": ",
                            std::strerror(errno), "\n");
  file_.close();
}

}  // namespace zerod

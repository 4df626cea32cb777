#include "tests/soak/testbed.h"

#include <algorithm>
#include <csignal>
#include <fstream>
#include <stdexcept>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "tests/soak/descendants.h"
#include "tests/support/paths.h"

namespace zerod::soak {

namespace fs = std::filesystem;

void Await(std::string_view what, const std::function<bool()>& done) {
  const absl::Time start = absl::Now();
  while (!done()) {
    const absl::Duration waited = absl::Now() - start;
    if (waited > kProcessDeadline) throw std::runtime_error(absl::StrCat("timed out: ", what));
    absl::SleepFor(std::clamp(waited / 4, absl::Milliseconds(10), absl::Milliseconds(200)));
  }
}

Testbed::Testbed(const fs::path& dir, int store_port)
    : dir_(dir), store_(store_port != 0 ? std::make_unique<FlakyLink>(store_port) : nullptr) {
  AdoptOrphans();
  std::signal(SIGHUP, SIG_DFL);  // Under nohup, the processes would ignore it too.
  fs::create_directories(dir_ / "tmp");
  fs::create_directories(dir_.native() + kSharedMemoryLinks);
  std::ofstream(dir_.native() + kControlsFile) << std::string(sizeof(Controls), '\0');
  controls_ = Controls::Map(dir_);
  if (controls_ == nullptr) throw std::runtime_error("cannot map the controls in " + dir_.native());
}

fs::path Testbed::out() const {
  return store_ ? "s3://jobs" / dir_.parent_path().filename() : dir_ / "out";
}

fs::path Testbed::local_out() const {
  return store_ ? dir_ / "train-cache/s3/jobs" / out().filename() : out();
}

Testbed::~Testbed() {
  munmap(controls_, sizeof(Controls));
  ReapOrphans();
}

std::unique_ptr<Subprocess> Testbed::Start(const std::string& name, Words argv,
                                           Environment environment, bool pipe_stdout) const {
  argv[0] = BuiltProgram(argv[0]);
  environment.insert({{kRunVariable, dir_},
                      {"LD_PRELOAD", BuiltProgram("libdisk_hooks.so")},
                      {"HOME", dir_ / "tmp"},
                      {"TMPDIR", dir_ / "tmp"}});
  if (store_) environment.merge(StoreVariables(store_->port(), dir_ / (name + "-cache")));
  return Subprocess::Start({.argv = std::move(argv),
                            .environment = std::move(environment),
                            .log = dir_ / (name + ".log"),
                            .pipe_stdout = pipe_stdout})
      .value();
}

void Testbed::RequireNoLeftovers() const {
  // The kernel ends the children of a killed process, but not in the same instant.
  Await("a process is left", [] { return Descendants().empty(); });
  Words left;
  for (const fs::path& link : fs::directory_iterator(dir_.native() + kSharedMemoryLinks)) {
    if (fs::exists(link)) left.push_back(fs::read_symlink(link));
  }
  for (const fs::path& file : fs::directory_iterator(dir_ / "tmp")) left.push_back(file);
  if (!left.empty()) throw std::runtime_error("left behind: " + absl::StrJoin(left, ", "));
}

}  // namespace zerod::soak

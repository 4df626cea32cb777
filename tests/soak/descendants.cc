#include "tests/soak/descendants.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <sstream>
#include <vector>

#include "absl/strings/numbers.h"

namespace zerod::soak {
namespace {

namespace fs = std::filesystem;

// Empty if it cannot be read: a process may end at any moment.
std::string Slurp(const fs::path& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

int64_t Field(const std::string& status, const std::string& name) {
  return std::stoll(status.substr(status.find("\n" + name + ":") + name.size() + 2));
}

}  // namespace

void AdoptOrphans() { prctl(PR_SET_CHILD_SUBREAPER, 1); }

void ReapOrphans() {
  while (waitpid(-1, nullptr, WNOHANG) > 0) continue;
}

std::map<pid_t, Descendant> Descendants() {
  struct Child {
    pid_t pid;
    std::string program;
    bool ended;
  };
  std::multimap<pid_t, Child> children;
  for (const fs::directory_entry& entry : fs::directory_iterator("/proc")) {
    pid_t pid = 0;
    if (!absl::SimpleAtoi(entry.path().filename().native(), &pid)) continue;
    const std::string stat = Slurp(entry.path() / "stat");  // PID (PROGRAM) STATE PARENT ...
    const size_t begin = stat.find('(') + 1;
    const size_t end = stat.rfind(')');
    if (end == std::string::npos) continue;
    std::istringstream fields(stat.substr(end + 1));
    char state = 0;
    pid_t parent = 0;
    fields >> state >> parent;
    // Until its last thread is gone, a zombie still has its files and its port.
    std::error_code gone;
    const bool ended = state == 'Z' && fs::hard_link_count(entry.path() / "task", gone) <= 3;
    children.insert({parent, {pid, stat.substr(begin, end - begin), ended || gone}});
  }
  std::map<pid_t, Descendant> found;
  for (std::vector<pid_t> parents = {getpid()}; !parents.empty();) {
    const pid_t parent = parents.back();
    parents.pop_back();
    while (const auto node = children.extract(parent)) {
      const Child& child = node.mapped();
      if (!child.ended) found[child.pid] = {child.program, parent};
      parents.push_back(child.pid);
    }
  }
  return found;
}

std::string CommandLineOf(pid_t pid) { return Slurp("/proc/" + std::to_string(pid) + "/cmdline"); }

bool SignalDescendant(pid_t pid, int signal) {
  return Descendants().contains(pid) && kill(pid, signal) == 0;
}

Holdings HoldingsOf(pid_t pid) {
  const fs::path dir = fs::path("/proc") / std::to_string(pid);
  const std::string status = Slurp(dir / "status");
  return {.resident_bytes = 1024 * (Field(status, "RssAnon") + Field(status, "RssShmem")),
          .descriptors = std::distance(fs::directory_iterator(dir / "fd"), {}),
          .threads = Field(status, "Threads"),
          .mappings = std::ranges::count(Slurp(dir / "maps"), '\n')};
}

}  // namespace zerod::soak

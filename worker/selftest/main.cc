// zerod-selftest, which `zerod selftest` runs. The wheel-only build has it too, but has no CLI11.

#include <algorithm>
#include <cstdio>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "core/status_macros.h"
#include "host/version.h"
#include "worker/selftest/group.h"
#include "worker/selftest/selftest.h"

namespace zerod::selftest {
namespace {

struct Flag {
  std::string_view name;
  std::string_view value;  // Empty if it takes none.
  std::string_view help;
};

constexpr Flag kFlags[] = {
    {"--device", "auto|cpu|cuda", "What to check; auto, the default, is the CPU and every GPU"},
    {"--only", "kernels|collectives|training", "Run only these checks"},
    {"--timeout", "SECONDS", "How long one check may take; 60 by default"},
    {"--json", "", "Print the report as JSON"},
    {"--version", "", "Print the version and exit"},
    {"--help", "", "Print this help and exit"}};

// Returns whether `word` asked for something to be printed in place of the report.
bool PrintIfAsked(std::string_view word) {
  if (word == "--version") {
    std::puts(VersionLine("zerod-selftest").c_str());
  } else if (word == "--list-flags") {  // See host/flags/program_flags.h.
    for (const Flag& flag : kFlags) absl::PrintF("%s\t%s\t%s\n", flag.name, flag.value, flag.help);
  } else if (word == "--help" || word == "-h") {
    std::puts("Checks the kernels, the collectives and training on this machine's devices.\n");
    std::puts("Usage: zerod selftest [OPTIONS]\n\nOPTIONS:");
    for (const Flag& flag : kFlags) {
      absl::PrintF("          %-36s %s\n", absl::StrCat(flag.name, " ", flag.value), flag.help);
    }
  } else {
    return false;
  }
  return true;
}

absl::Status SetOption(const Flag& flag, const std::string& value, Options& options) {
  if (flag.name == "--timeout") {
    int seconds = 0;
    if (!absl::SimpleAtoi(value, &seconds) || seconds < 1) {
      return absl::InvalidArgumentError(
          absl::StrCat("--timeout is '", value, "', but must be a whole number above 0"));
    }
    options.timeout = absl::Seconds(seconds);
    return absl::OkStatus();
  }
  const std::vector<std::string> choices = absl::StrSplit(flag.value, '|');
  if (std::ranges::count(choices, value) == 0) {
    return absl::InvalidArgumentError(
        absl::StrCat(flag.name, " is '", value, "', but must be one of ", flag.value));
  }
  (flag.name == "--device" ? options.device : options.only) = value;
  return absl::OkStatus();
}

absl::StatusOr<Options> ParseOptions(const std::vector<std::string>& words) {
  Options options;
  for (size_t i = 0; i < words.size(); ++i) {
    std::vector<std::string> parts = absl::StrSplit(words[i], absl::MaxSplits('=', 1));
    const Flag* flag = std::ranges::find(kFlags, parts[0], &Flag::name);
    if (words[i] == "--json") {
      options.json = true;
    } else if (flag == std::end(kFlags) || flag->value.empty()) {
      return absl::InvalidArgumentError(
          absl::StrCat("selftest does not take '", words[i], "'. See `zerod selftest --help`"));
    } else {
      if (parts.size() == 1) parts.push_back(++i < words.size() ? words[i] : "");
      ZEROD_RETURN_IF_ERROR(SetOption(*flag, parts[1], options));
    }
  }
  return options;
}

int Main(const std::vector<std::string>& words) {
  if (words.size() == 2 && words[0] == kTaskFlag) {
    RunTask(ParseTask(words[1]));
    return 0;
  }
  if (std::ranges::any_of(words, PrintIfAsked)) return 0;
  const absl::StatusOr<Options> options = ParseOptions(words);
  const absl::StatusOr<bool> passed = options.ok() ? RunSelftest(*options) : options.status();
  if (passed.ok()) return *passed ? 0 : 1;
  absl::FPrintF(stderr, "zerod: %s.\n", passed.status().message());
  return 2;
}

}  // namespace
}  // namespace zerod::selftest

int main(int argc, char** argv) {
  return zerod::selftest::Main(std::vector<std::string>(argv + 1, argv + argc));
}

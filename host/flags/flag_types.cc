#include "host/flags/flag_types.h"
#include "host/flags/suggestions.h"

#include <cmath>
#include <vector>

namespace zerod {

CLI::Option* AddValue(CLI::App& app, const std::string& name, const std::string& type,
                      const std::string& help,
                      const std::function<void(const std::string&)>& take) {
  return app.add_option_function<std::string>(name, take, help)
      ->type_name(name.starts_with('-') ? type : "");
}

CLI::Option* AddText(CLI::App& app, const std::string& name, std::string& target,
                     const std::string& type, const std::string& help) {
  return AddValue(app, name, type, help, [&target, name](const std::string& text) {
    if (text.empty()) throw CLI::ValidationError(name, "it is empty");
    target = text;
  });
}

double ParseNumber(const std::string& flag, const std::string& text) {
  double value = 0;
  if (absl::SimpleAtod(text, &value) && std::isfinite(value)) return value;
  throw CLI::ValidationError(flag, absl::StrCat("'", text, "' is not a number"));
}

CLI::Option* AddNumber(CLI::App& app, const std::string& name, std::optional<double>& target,
                       const std::string& help) {
  return AddValue(app, name, "X", help,
                  [&target, name](const std::string& text) { target = ParseNumber(name, text); });
}

CLI::Option* AddSeconds(CLI::App& app, const std::string& name, std::optional<double>& target,
                        const std::string& help) {
  return AddValue(app, name, "SECONDS", help, [&target, name](const std::string& text) {
    target = ParseNumber(name, text);
    if (*target < 0) throw CLI::ValidationError(name, "it must be 0 or more");
  });
}

void AddLeaseFlag(CLI::App& app, absl::Duration& length) {
  static constexpr double kShortest = 0.1;
  static constexpr double kLongest = 86400;
  const std::string help =
      absl::StrCat("How long a worker or rank may be silent before it counts as frozen (default: ",
                   absl::ToDoubleSeconds(length), ")");
  AddValue(app, "--lease", "SECONDS", help, [&length](const std::string& text) {
    const double seconds = ParseNumber("--lease", text);
    if (seconds < kShortest || seconds > kLongest) {
      throw CLI::ValidationError(
          "--lease", absl::StrCat("it must be from ", kShortest, " to ", kLongest, " seconds"));
    }
    length = absl::Seconds(seconds);
  });
}

std::string DescribeParseError(const CLI::App& app, const CLI::ParseError& error) {
  // A misspelt flag also leaves a required one missing, and is the more useful of the two to name.
  const std::vector<std::string> unknown = app.remaining(/*recurse=*/true);
  if (unknown.empty()) return error.what();
  const std::string& word = unknown[0];
  const std::vector<CLI::App*> chosen = app.get_subcommands();
  const CLI::App& command = chosen.empty() ? app : *chosen[0];
  return absl::StrCat(
      "unknown argument '", word, "'",
      word.starts_with('-') ? SuggestFlag(command, word) : SuggestCommand(command, word));
}

}  // namespace zerod

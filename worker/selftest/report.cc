#include "worker/selftest/report.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"

namespace zerod::selftest {

using Outcome = CheckResult::Outcome;

int Report::Count(Outcome outcome) const {
  int count = 0;
  for (const Section& section : sections) {
    count += static_cast<int>(std::ranges::count(section.checks, outcome, &CheckResult::outcome));
  }
  return count;
}

std::string FormatMachine(const Report& report) {
  std::string text;
  for (const Fact& fact : report.machine) {
    absl::StrAppendFormat(&text, "%-17s %s\n", fact.name, fact.value);
  }
  return text;
}

std::string FormatSection(const Section& section) {
  constexpr const char* kMarks[] = {"ok", "FAILED", "skipped"};
  std::string text = absl::StrCat("\n", section.title, "\n");
  for (const CheckResult& check : section.checks) {
    absl::StrAppendFormat(&text, "  %-8s %s", kMarks[static_cast<int>(check.outcome)], check.name);
    for (const auto& [unit, value] : check.figures) {
      absl::StrAppendFormat(&text, ", %.*f %s", value < 10 ? 2 : 0, value, unit);
    }
    if (!check.detail.empty()) {
      absl::StrAppend(&text, ": ", absl::StrReplaceAll(check.detail, {{"\n", "\n             "}}));
    }
    text += '\n';
  }
  return text;
}

std::string FormatVerdict(const Report& report) {
  std::string text = absl::StrFormat("\n%d passed, %d failed and %d skipped, in %.0f s.\n",
                                     report.Count(Outcome::kPassed), report.Count(Outcome::kFailed),
                                     report.Count(Outcome::kSkipped), report.seconds);
  for (const Section& section : report.sections) {
    for (const CheckResult& check : section.checks) {
      if (check.outcome != Outcome::kFailed) continue;
      absl::StrAppend(&text, "FAILED: ", check.name, " (", section.title, ")\n");
    }
  }
  return text;
}

std::string FormatJson(const Report& report) {
  using Json = nlohmann::ordered_json;
  constexpr const char* kOutcomes[] = {"passed", "failed", "skipped"};
  Json json = {{"passed", report.Count(Outcome::kFailed) == 0},
               {"seconds", report.seconds},
               {"machine", Json::object()},
               {"checks", Json::array()}};
  for (const Fact& fact : report.machine) json["machine"][fact.name] = fact.value;
  for (const Section& section : report.sections) {
    for (const CheckResult& check : section.checks) {
      json["checks"].push_back({{"section", section.title},
                                {"name", check.name},
                                {"outcome", kOutcomes[static_cast<int>(check.outcome)]},
                                {"detail", check.detail},
                                {"figures", check.figures}});
    }
  }
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace zerod::selftest

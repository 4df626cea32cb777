// What the self-test found, and its two printed forms.

#ifndef ZEROD_WORKER_SELFTEST_REPORT_H_
#define ZEROD_WORKER_SELFTEST_REPORT_H_

#include <map>
#include <string>
#include <vector>

namespace zerod::selftest {

struct Fact {
  std::string name;
  std::string value;
};

struct CheckResult {
  enum class Outcome { kPassed, kFailed, kSkipped };

  std::string name;
  Outcome outcome = Outcome::kPassed;
  std::string detail;                     // Why it did not pass.
  std::map<std::string, double> figures;  // By their units, such as "GB/s".
};

struct Section {
  std::string title;
  std::vector<CheckResult> checks;
};

struct Report {
  int Count(CheckResult::Outcome outcome) const;

  std::vector<Fact> machine;
  std::vector<Section> sections;
  double seconds = 0;
};

// The text is these in turn, so that it can be printed as it becomes known.
std::string FormatMachine(const Report& report);
std::string FormatSection(const Section& section);
std::string FormatVerdict(const Report& report);

std::string FormatJson(const Report& report);

}  // namespace zerod::selftest

#endif  // ZEROD_WORKER_SELFTEST_REPORT_H_

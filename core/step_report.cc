// A StepReport as bytes: a version, then its fields as 64-bit words and counted strings.

#include <bit>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "core/status_macros.h"
#include "core/step_rule.h"

namespace zerod {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr int64_t kVersion = 1;

void PutWord(std::string& out, int64_t word) {
  out.append(reinterpret_cast<const char*>(&word), sizeof(word));
}

void PutString(std::string& out, std::string_view bytes) {
  PutWord(out, std::ssize(bytes));
  out.append(bytes);
}

// Past the end it gives zeros and empty strings, and is no longer ok().
class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  int64_t Word() {
    int64_t word = 0;
    const std::string_view bytes = Take(sizeof(word));
    if (ok_) std::memcpy(&word, bytes.data(), bytes.size());
    return word;
  }
  std::string_view String() { return Take(Word()); }

  bool ok() const { return ok_; }
  bool at_end() const { return rest_.empty(); }

 private:
  std::string_view Take(uint64_t size) {
    ok_ = ok_ && size <= rest_.size();
    if (!ok_) return {};
    const std::string_view bytes = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return bytes;
  }

  std::string_view rest_;
  bool ok_ = true;
};

}  // namespace

std::string SerializeReport(const StepReport& report) {
  std::string out;
  PutWord(out, kVersion);
  PutWord(out, report.step);
  PutWord(out, report.tokens);
  PutWord(out, report.has_targets ? 1 : 0);
  PutString(out, report.squared_norm.Serialize());
  PutWord(out, report.fault ? 1 : 0);
  if (report.fault) {
    PutWord(out, report.fault->worker);
    PutString(out, report.fault->tensor);
  }
  PutWord(out, std::ssize(report.losses));
  for (const LossPart& part : report.losses) {
    PutWord(out, part.micro_batch);
    PutWord(out, std::bit_cast<int64_t>(part.loss));
  }
  return out;
}

absl::StatusOr<StepReport> ParseReport(std::string_view bytes) {
  Reader in(bytes);
  if (const int64_t version = in.Word(); in.ok() && version != kVersion) {
    return absl::InvalidArgumentError(absl::StrCat("a step report has version ", version, ", not ",
                                                   kVersion, ": run one zerod on every rank"));
  }
  StepReport report;
  report.step = in.Word();
  report.tokens = in.Word();
  report.has_targets = in.Word() != 0;
  ZEROD_ASSIGN_OR_RETURN(report.squared_norm, ExactSum::Parse(in.String()));
  if (in.Word() != 0) {
    report.fault = {.worker = static_cast<int>(in.Word()), .tensor = std::string(in.String())};
  }
  for (uint64_t left = in.Word(); left > 0 && in.ok(); --left) {
    report.losses.push_back({.micro_batch = in.Word(), .loss = std::bit_cast<double>(in.Word())});
  }
  if (!in.ok() || !in.at_end()) {
    return absl::InvalidArgumentError("a step report has the wrong number of bytes");
  }
  return report;
}

}  // namespace zerod

// The few fields of TensorFlow's messages that are needed, encoded here to spare a dependency:
//
//   Event       1 wall_time (double), 2 step, 3 file_version, 5 summary, 7 session_log
//   Summary     1 value (repeated): 1 tag, 2 simple_value (float)
//   SessionLog  1 status, where START is 1

#include "job/output/event_file.h"

#include <algorithm>
#include <bit>
#include <vector>

#include "absl/crc/crc32c.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "core/status_macros.h"

namespace zerod {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::string_view kNamePrefix = "events.out.tfevents.";
// About 60,000 steps. A disk that stays full must not fill the memory too.
constexpr size_t kMostQueued = size_t{16} << 20;

template <typename T>
std::string BytesOf(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

std::string Varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

std::string Field(int number, int64_t value) { return Varint(number << 3) + Varint(value); }
std::string Field(int number, double value) { return Varint(number << 3 | 1) + BytesOf(value); }
std::string Field(int number, float value) { return Varint(number << 3 | 5) + BytesOf(value); }
std::string Field(int number, std::string_view value) {
  return absl::StrCat(Varint(number << 3 | 2), Varint(value.size()), value);
}

std::string WithChecksum(const std::string& bytes) {
  const auto crc = static_cast<uint32_t>(absl::ComputeCrc32c(bytes));
  return bytes + BytesOf<uint32_t>(std::rotr(crc, 15) + 0xa282ead8);
}

// Readers take the files in the order of their names, and the machine that wrote the last one may
// have had another time of day.
int64_t NextStamp(const std::vector<std::string>& names, absl::Time now) {
  int64_t next = absl::ToUnixSeconds(now);
  for (std::string_view name : names) {
    uint32_t stamp = 0;
    if (absl::ConsumePrefix(&name, kNamePrefix) &&
        absl::SimpleAtoi(name.substr(0, name.find('.')), &stamp)) {
      next = std::max(next, int64_t{stamp} + 1);
    }
  }
  return next;
}

}  // namespace

absl::StatusOr<EventFile> EventFile::Create(const std::filesystem::path& dir, int64_t first_x,
                                            absl::Time now, FileSystem& system) {
  ZEROD_RETURN_IF_ERROR(CreateDirectories(dir, system));
  ZEROD_ASSIGN_OR_RETURN(const std::vector<std::string> names, system.List(dir));
  for (int64_t stamp = NextStamp(names, now);; ++stamp) {
    absl::StatusOr<File> file = File::Create(
        dir / absl::StrCat(kNamePrefix, absl::Dec(stamp, absl::kZeroPad10), ".zerod"), system);
    if (absl::IsAlreadyExists(file.status())) continue;  // Another job shares the folder.
    ZEROD_RETURN_IF_ERROR(file.status());
    EventFile events(*std::move(file));
    // Version 2 tells readers that a session's start, and nothing else, voids points.
    events.Queue(0, Field(3, "brain.Event:2"), now);
    events.Queue(first_x, Field(7, Field(1, int64_t{1})), now);
    events.Flush().IgnoreError();  // Add() retries, and reports the error.
    return events;
  }
}

absl::Status EventFile::Add(int64_t x, std::span<const Scalar> scalars, absl::Time now) {
  std::string summary;
  for (const Scalar& scalar : scalars) {
    summary += Field(1, Field(1, scalar.tag) + Field(2, static_cast<float>(scalar.value)));
  }
  if (queued_.size() < kMostQueued) Queue(x, Field(5, summary), now);
  return Flush();
}

void EventFile::Queue(int64_t x, std::string_view what, absl::Time now) {
  const std::string event = absl::StrCat(Field(1, absl::ToDoubleSeconds(now - absl::UnixEpoch())),
                                         x == 0 ? "" : Field(2, x), what);
  absl::StrAppend(&queued_, WithChecksum(BytesOf<uint64_t>(event.size())), WithChecksum(event));
}

// A write that failed half-way is repeated over itself.
absl::Status EventFile::Flush() {
  ZEROD_RETURN_IF_ERROR(file_.WriteAt(written_, queued_));
  written_ += std::ssize(queued_);
  queued_.clear();
  return absl::OkStatus();
}

}  // namespace zerod

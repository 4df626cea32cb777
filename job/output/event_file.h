// Writes the file that TensorBoard reads: TFRecord frames, each around a tensorflow.Event.

#ifndef ZEROD_JOB_OUTPUT_EVENT_FILE_H_
#define ZEROD_JOB_OUTPUT_EVENT_FILE_H_

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "storage/files.h"

namespace zerod {

class EventFile {
 public:
  struct Scalar {
    std::string_view tag;
    double value = 0;
  };

  // Begins a file that is read after those in `dir`, and voids their points from `first_x` on.
  static absl::StatusOr<EventFile> Create(const std::filesystem::path& dir, int64_t first_x,
                                          absl::Time now, FileSystem& system = FileSystem::Real());

  // What cannot be written is kept for the next call, so a disk that was full leaves no gap.
  absl::Status Add(int64_t x, std::span<const Scalar> scalars, absl::Time now);

  const std::filesystem::path& path() const { return file_.path(); }

 private:
  explicit EventFile(File file) : file_(std::move(file)) {}

  void Queue(int64_t x, std::string_view what, absl::Time now);
  absl::Status Flush();

  File file_;
  int64_t written_ = 0;
  std::string queued_;
};

}  // namespace zerod

#endif  // ZEROD_JOB_OUTPUT_EVENT_FILE_H_

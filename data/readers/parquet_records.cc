// Reads what the program in parquet_main.cc prints.

#include <utility>

#include "absl/strings/numbers.h"
#include "core/status_macros.h"
#include "data/readers/bad_data.h"
#include "data/readers/records.h"
#include "host/subprocess.h"
#include "storage/files.h"

namespace zerod {
namespace {

class ParquetRecords final : public RecordReader {
 public:
  ParquetRecords(File file, std::unique_ptr<Subprocess> program)
      : file_(std::move(file)), program_(std::move(program)) {}

  absl::Status ReadCount() {
    ZEROD_ASSIGN_OR_RETURN(const std::string count, ReadLine());
    return absl::SimpleAtoi(count, &rows_) && rows_ >= 0 ? absl::OkStatus()
                                                         : Error("it has no count of its rows");
  }

  absl::StatusOr<bool> Next(Record& record) override {
    if (place_.row == rows_) return false;
    ++place_.row;
    record.place = place_;
    ZEROD_ASSIGN_OR_RETURN(record.json, ReadLine());
    return true;
  }

  int64_t position() const override {
    if (rows_ == 0) return 0;
    const double part = static_cast<double>(place_.row) / static_cast<double>(rows_);
    return static_cast<int64_t>(part * static_cast<double>(file_.size()));
  }

 private:
  absl::Status Error(std::string_view why) const {
    return BadData(place_.In(file_.path()), ": cannot be read as Parquet or Arrow: ", why);
  }

  absl::StatusOr<std::string> ReadLine() {
    absl::StatusOr<std::string> line = program_->ReadLine(absl::InfiniteDuration());
    if (line.ok() && line->starts_with('!')) return Error(line->substr(1));
    if (line.ok()) return line;
    const std::optional<ExitStatus> exit = program_->Wait(absl::Seconds(10));
    if (!exit) return line;
    return Error(exit->code == 0 && exit->signal == 0 ? "it has fewer rows than its footer says"
                                                      : "zerod-parquet " + exit->Describe());
  }

  File file_;
  std::unique_ptr<Subprocess> program_;
  int64_t rows_ = 0;
  RowPlace place_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<RecordReader>> ReadParquetRecords(
    const std::filesystem::path& file, const std::vector<std::string>& wanted) {
  ZEROD_ASSIGN_OR_RETURN(File opened, File::Open(file));
  SubprocessOptions options{.argv = {SiblingProgram("zerod-parquet"), file},
                            .log = "/dev/null",
                            .pipe_stdout = true,
                            .own_process_group = true};
  options.argv.insert(options.argv.end(), wanted.begin(), wanted.end());
  ZEROD_ASSIGN_OR_RETURN(std::unique_ptr<Subprocess> program,
                         Subprocess::Start(std::move(options)));
  auto reader = std::make_unique<ParquetRecords>(std::move(opened), std::move(program));
  ZEROD_RETURN_IF_ERROR(reader->ReadCount());
  return reader;
}

}  // namespace zerod

// Which of the listed files are data, and in what format.

#ifndef ZEROD_DATA_DATA_SOURCES_H_
#define ZEROD_DATA_DATA_SOURCES_H_

#include <cstdint>
#include <filesystem>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "data/data_request.h"
#include "data/readers/records.h"
#include "data/warnings.h"

namespace zerod {

struct Source {
  std::filesystem::path path;
  DataFormat format = DataFormat::kText;  // Never kAuto.
  int64_t bytes = 0;
};

// Looks at the start of each file. Every file that it passes over gets a warning.
absl::StatusOr<std::vector<Source>> ChooseSources(const DataRequest& request, Warnings& warnings);

// `source` is not text.
absl::StatusOr<std::unique_ptr<RecordReader>> OpenRecords(const Source& source,
                                                          const ColumnNames& columns);

}  // namespace zerod

#endif  // ZEROD_DATA_DATA_SOURCES_H_

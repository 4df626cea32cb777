// Lets the cross-checks call the code that reads data and models.

#include <filesystem>
#include <iostream>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_join.h"
#include "core/status_macros.h"
#include "data/prepare_data.h"
#include "data/token_cache.h"
#include "host/host.h"
#include "models/hf/export_model.h"
#include "models/hf/hub.h"
#include "models/hf/model_folder.h"

namespace zerod {
namespace {

constexpr std::string_view kUsage = R"(usage:
  rows MODEL DATA CACHE_FILE  a line of ids, "|" and labels for each example
  count MODEL DATA CACHE_FILE the rows, the tokens, the threads, and the peak of memory in bytes
  export MODEL DTYPE OUT [MAX_FILE_BYTES]  the hash of the weights)";

absl::StatusOr<TokenCache> Prepare(const std::string& model, const std::string& data,
                                   const std::string& file) {
  ZEROD_ASSIGN_OR_RETURN(const std::filesystem::path dir, LocateModel(model, false, nullptr));
  ZEROD_ASSIGN_OR_RETURN(const ModelSpec spec, ReadModelSpec(dir));
  const DataRequest request{.data = data,
                            .model_dir = dir,
                            .vocab = spec.vocab,
                            .eos_token = spec.eos_token,
                            .text_row_tokens = spec.max_positions,
                            .max_row_tokens = spec.max_positions,
                            .example_row_tokens = spec.max_positions,
                            .threads = InspectHost().cores};
  ZEROD_ASSIGN_OR_RETURN(const PreparedData prepared, PrepareData(request, file));
  for (const std::string& warning : prepared.warnings) std::cerr << warning << '\n';
  return TokenCache::Open(file);
}

absl::Status Rows(const std::string& model, const std::string& data, const std::string& file) {
  ZEROD_ASSIGN_OR_RETURN(const TokenCache cache, Prepare(model, data, file));
  for (int64_t i = 0; i < cache.rows(); ++i) {
    const TokenRow row = cache.Row(i);
    for (size_t k = 0; k < row.starts.size(); ++k) {
      const size_t start = row.starts[k];
      const size_t length =
          (k + 1 < row.starts.size() ? row.starts[k + 1] : row.ids.size()) - start;
      std::cout << absl::StrJoin(row.ids.subspan(start, length), " ") << " | "
                << absl::StrJoin(row.labels.subspan(start, length), " ") << '\n';
    }
  }
  return absl::OkStatus();
}

absl::Status Count(const std::string& model, const std::string& data, const std::string& file) {
  ZEROD_ASSIGN_OR_RETURN(const TokenCache cache, Prepare(model, data, file));
  std::cout << cache.rows() << ' ' << cache.tokens() << ' ' << InspectHost().cores << ' '
            << PeakResidentBytes() << '\n';
  return absl::OkStatus();
}

absl::Status Export(const std::string& model, Precision precision, const std::string& out,
                    int64_t max_file_bytes) {
  ZEROD_ASSIGN_OR_RETURN(const std::filesystem::path dir, LocateModel(model, true, nullptr));
  ZEROD_ASSIGN_OR_RETURN(const ModelSpec spec, ReadModelSpec(dir));
  ZEROD_ASSIGN_OR_RETURN(const ModelWeights weights, ModelWeights::Open(dir, spec));
  const WeightReader read = std::bind_front(&ModelWeights::Read, &weights);
  ZEROD_ASSIGN_OR_RETURN(const std::string hash,
                         ExportModel(spec, read, dir, precision, out, max_file_bytes));
  std::cout << hash << '\n';
  return absl::OkStatus();
}

absl::Status Run(const std::vector<std::string>& args) {
  if (args.size() == 4 && args[0] == "rows") return Rows(args[1], args[2], args[3]);
  if (args.size() == 4 && args[0] == "count") return Count(args[1], args[2], args[3]);
  if (args.size() >= 4 && args[0] == "export" && PrecisionFromName(args[2]).has_value()) {
    return Export(args[1], *PrecisionFromName(args[2]), args[3],
                  args.size() > 4 ? std::stoll(args[4]) : kDefaultMaxFileBytes);
  }
  return absl::InvalidArgumentError(kUsage);
}

}  // namespace
}  // namespace zerod

int main(int argc, char** argv) {
  std::ios::sync_with_stdio(false);
  const absl::Status status = zerod::Run({argv + 1, argv + argc});
  if (!status.ok()) std::cerr << status.message() << '\n';
  return status.ok() ? 0 : 2;
}

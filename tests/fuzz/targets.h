// A fuzz target for each parser that zerod has of its own.

#ifndef ZEROD_TESTS_FUZZ_TARGETS_H_
#define ZEROD_TESTS_FUZZ_TARGETS_H_

#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"

namespace zerod::fuzz {

struct Target {
  std::string_view name;
  // Inputs that the parser accepts.
  std::vector<std::string> (*seeds)();
  // Returns the parser's verdict. Aborts if it is of the wrong kind, or a promise is broken.
  absl::Status (*run)(std::string_view input);
};

extern const Target kConfig, kModelConfig, kSafetensors, kManifest, kTokenizer, kJinja,
    kChatTemplate, kRows, kSplits, kUrl, kJobFlags, kDescription, kPeftAdapter, kFourBit,
    kAddedTokens, kReplicas, kBatcher, kPage;

std::span<const Target* const> Targets();

// What the targets share.

// An input may stand for several files, with this between them.
inline constexpr std::string_view kNextPart = "\n=====\n";
// Empty if there are fewer.
std::string_view Part(std::string_view input, size_t index);

void Require(bool holds, std::string_view promise);
// Returns `status`, which must be OK or have that code.
absl::Status Verdict(absl::Status status,
                     absl::StatusCode code = absl::StatusCode::kInvalidArgument);

// A file of the checkout.
std::string SourceFile(std::string_view path);
// Writes a file in a folder that is removed when the process ends, and returns its path.
std::filesystem::path WriteScratch(const std::filesystem::path& name, std::string_view content);
// A folder with a tokenizer of 257 ids, its end token, and a chat template.
const std::filesystem::path& ModelDir();

}  // namespace zerod::fuzz

#endif  // ZEROD_TESTS_FUZZ_TARGETS_H_

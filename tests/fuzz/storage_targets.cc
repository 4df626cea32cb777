#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "core/status_macros.h"
#include "core/url.h"
#include "storage/checkpoint/checkpoint.h"
#include "storage/checkpoint/manifest.h"
#include "storage/files.h"
#include "storage/hasher.h"
#include "storage/objects/cache.h"
#include "storage/safetensors.h"
#include "tests/fuzz/targets.h"
#include "tests/storage/checkpoint/memory_file_system.h"

namespace zerod::fuzz {
namespace {

std::string Fixture(std::string_view name) {
  return SourceFile(absl::StrCat("tests/fixtures/checkpoint_v1/", name));
}

void Put(MemoryFileSystem& system, const std::filesystem::path& path, std::string_view content) {
  Require(RemoveAll(path, system).ok() && CreateDirectories(path.parent_path(), system).ok() &&
              WriteNewFile(path, content, system).ok(),
          "the file is written");
}

// A file. Or a header and the data, which get the length that no mutation would get right.
std::vector<std::string> SafetensorsSeeds() {
  return {Fixture("shard-00000.safetensors"), absl::StrCat(R"({"__metadata__": {"format": "pt"},
              "a": {"dtype": "F16", "shape": [2, 1], "data_offsets": [0, 4]},
              "b": {"dtype": "F64", "shape": [], "data_offsets": [4, 12]},
              "c": {"dtype": "I8", "shape": [3, 0], "data_offsets": [12, 12]}})",
                                                           kNextPart, "twelve bytes")};
}

absl::Status RunSafetensors(std::string_view input) {
  MemoryFileSystem system;
  const uint64_t header_bytes = Part(input, 0).size();
  Put(system, "/weights",
      header_bytes == input.size()
          ? std::string(input)
          : absl::StrCat(AsBytes(std::span(&header_bytes, 1)), Part(input, 0), Part(input, 1)));
  const File file = File::Open("/weights", system).value();
  const absl::StatusOr<std::vector<StoredTensor>> tensors = ReadSafetensorsHeader(file);
  ZEROD_RETURN_IF_ERROR(Verdict(tensors.status()));
  for (const StoredTensor& tensor : *tensors) {
    Require(tensor.file_offset + tensor.numel() * ElementBytes(tensor.dtype) <= file.size(),
            "a tensor lies in its file");
    std::vector<float> values(tensor.numel());
    Require(ReadFloats(file, tensor, 0, values).ok() == IsFloatDtype(tensor.dtype),
            "floats can be read");
  }
  return absl::OkStatus();
}

// The fixture's manifest after its first line, which is added with the right checksum.
std::vector<std::string> ManifestSeeds() {
  const std::string text = Fixture("manifest.json");
  return {text.substr(text.find('\n') + 1)};
}

void ReadEverySlot(const Checkpoint& checkpoint) {
  for (const CheckpointTensor& tensor : checkpoint.header().tensors) {
    for (const auto& [slot, dtype] : tensor.slots) {
      std::string bytes(tensor.numel() * ElementBytes(dtype), '\0');
      Verdict(checkpoint.Read(tensor.name, slot, 0, bytes), absl::StatusCode::kDataLoss)
          .IgnoreError();
      if (!IsFloatDtype(dtype)) continue;
      std::vector<float> half(tensor.numel() / 2);
      Verdict(checkpoint.ReadFloats(tensor.name, slot, std::ssize(half), half),
              absl::StatusCode::kDataLoss)
          .IgnoreError();
    }
  }
}

absl::Status RunManifest(std::string_view input) {
  static const std::map<std::string, std::string> files = [] {
    std::map<std::string, std::string> read;
    for (const char* name :
         {"shard-00000.safetensors", "shard-00001.safetensors", "model_files/tokenizer.json"}) {
      read[absl::StrCat("/c/", name)] = Fixture(name);
    }
    return read;
  }();
  MemoryFileSystem system;
  for (const auto& [path, content] : files) Put(system, path, content);
  Put(system, "/c/manifest.json",
      absl::StrCat(R"({"checksum": ")", absl::Hex(Checksum(input), absl::kZeroPad16), "\",\n",
                   input));

  const absl::StatusOr<Checkpoint> checkpoint = Checkpoint::Open("/c", system);
  if (absl::IsUnimplemented(checkpoint.status())) return checkpoint.status();
  ZEROD_RETURN_IF_ERROR(Verdict(checkpoint.status(), absl::StatusCode::kDataLoss));
  ReadEverySlot(*checkpoint);

  const std::string encoded = EncodeManifest(ReadManifest("/c", system).value()).value();
  Put(system, "/again/manifest.json", encoded);
  Require(EncodeManifest(ReadManifest("/again", system).value()).value() == encoded,
          "a manifest reads back as it was written");
  return Verdict(checkpoint->Verify(), absl::StatusCode::kDataLoss);
}

// What follows s3://. No store is asked.
std::vector<std::string> UrlSeeds() { return {"bucket", "bucket/a/..b/c:d@é/", "b/.a/*.jsonl"}; }

absl::Status RunUrl(std::string_view input) {
  const std::string url = absl::StrCat(kUrlScheme, input);
  ZEROD_RETURN_IF_ERROR(Verdict(CheckUrl(url)));
  const std::filesystem::path copy = LocalPath(url);
  Require(copy.lexically_normal().native() ==
              absl::StrCat(CacheDir().native(), "/s3/", absl::StripSuffix(input, "/")),
          "an object's copy has a place of its own in the cache");
  Require(copy.native().find('\0') == std::string::npos, "the system sees all of that path");
  return absl::OkStatus();
}

}  // namespace

const Target kSafetensors = {"safetensors", SafetensorsSeeds, RunSafetensors};
const Target kManifest = {"manifest", ManifestSeeds, RunManifest};
const Target kUrl = {"url", UrlSeeds, RunUrl};

}  // namespace zerod::fuzz

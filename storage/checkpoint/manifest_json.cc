// The stored form of a manifest. Within this file, a value of the wrong form is an exception.

#include <algorithm>
#include <bit>
#include <charconv>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <stdexcept>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "core/json_limits.h"
#include "core/status_macros.h"
#include "storage/checkpoint/layout.h"
#include "storage/checkpoint/manifest.h"
#include "storage/files.h"
#include "storage/hasher.h"

namespace zerod {
namespace {

using Json = nlohmann::json;

constexpr int64_t kPreambleBytes = 256;
// More than the pieces that fill kMaxManifestBytes have.
constexpr int64_t kMaxValues = 16'000'000;
constexpr size_t kHexDigits = 16;
constexpr std::string_view kKinds[] = {"parameter", "frozen_parameter", "buffer"};

void Require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

Json ParseJson(std::string_view text) {
  const absl::Status limits = CheckJsonLimits(text, kMaxValues);
  if (!limits.ok()) throw std::invalid_argument(absl::StrCat("it ", limits.message()));
  return Json::parse(text);
}

std::string ToHex(uint64_t bits) { return absl::StrCat(absl::Hex(bits, absl::kZeroPad16)); }

uint64_t FromHex(std::string_view text) {
  uint64_t bits = 0;
  const char* end = text.data() + text.size();
  Require(text.size() == kHexDigits && std::from_chars(text.begin(), end, bits, 16).ptr == end,
          "a value is not 16 hexadecimal digits");
  return bits;
}

const std::string& Text(const Json& json) { return json.get_ref<const std::string&>(); }
const Json::array_t& Array(const Json& json) { return json.get_ref<const Json::array_t&>(); }
const Json::object_t& Object(const Json& json) { return json.get_ref<const Json::object_t&>(); }

template <typename T = int64_t>
T Whole(const Json& json) {
  Require(json.is_number_unsigned()
              ? std::in_range<T>(json.get<uint64_t>())
              : json.is_number_integer() && std::in_range<T>(json.get<int64_t>()),
          "a value is not a whole number in its range");
  return json.get<T>();
}

// A finite double is printed so that it reads back the same, and never looks like an integer.
Json EncodeDouble(double value) {
  return std::isfinite(value) ? Json(value) : Json(ToHex(std::bit_cast<uint64_t>(value)));
}

double ParseDouble(const Json& json) {
  return json.is_string() ? std::bit_cast<double>(FromHex(Text(json))) : json.get<double>();
}

Json EncodeBytes(const std::string& bytes) {
  if (IsUtf8(bytes) && bytes.find('\0') == std::string::npos) return bytes;
  Json json;
  json["base64"] = absl::Base64Escape(bytes);
  return json;
}

std::string ParseBytes(const Json& json) {
  if (json.is_string()) return Text(json);
  std::string bytes;
  Require(absl::Base64Unescape(Text(json.at("base64")), &bytes), "a value is not base64");
  return bytes;
}

template <typename T>
Json EncodeEach(const std::vector<T>& items, Json (*encode)(const T&)) {
  Json json = Json::array();
  for (const T& item : items) json.push_back(encode(item));
  return json;
}

template <typename T>
std::vector<T> ParseEach(const Json& json, T (*parse)(const Json&)) {
  std::vector<T> items;
  for (const Json& item : Array(json)) items.push_back(parse(item));
  return items;
}

Json EncodeStepState(const StepState& state) {
  Json json;
  json["step"] = state.step;
  json["applied"] = state.applied;
  json["consecutive_skips"] = state.consecutive_skips;
  json["loss_scale"] = EncodeDouble(state.loss_scale.scale);
  json["hysteresis"] = state.loss_scale.hysteresis;
  json["clean_steps"] = state.loss_scale.clean_steps;
  return json;
}

StepState ParseStepState(const Json& json) {
  return {Whole(json.at("step")),
          Whole(json.at("applied")),
          Whole(json.at("consecutive_skips")),
          {ParseDouble(json.at("loss_scale")), Whole<int>(json.at("hysteresis")),
           Whole(json.at("clean_steps"))}};
}

Json EncodeTensor(const CheckpointTensor& tensor) {
  Json json;
  json["name"] = tensor.name;
  json["aliases"] = tensor.aliases;
  json["shape"] = tensor.shape;
  json["kind"] = kKinds[static_cast<int>(tensor.kind)];
  json["scalars"] = json["slots"] = Json::object();
  for (const auto& [slot, dtype] : tensor.slots) json["slots"][slot] = dtype;
  for (const auto& [name, scalar] : tensor.scalars) {
    const double* real = std::get_if<double>(&scalar);
    json["scalars"][name] = real != nullptr ? EncodeDouble(*real) : Json(std::get<int64_t>(scalar));
  }
  return json;
}

CheckpointTensor ParseTensor(const Json& json) {
  CheckpointTensor tensor{.name = Text(json.at("name")),
                          .shape = ParseEach(json.at("shape"), Whole<>)};
  for (const Json& alias : Array(json.at("aliases"))) tensor.aliases.push_back(Text(alias));
  const auto* kind = std::ranges::find(kKinds, Text(json.at("kind")));
  Require(kind != std::end(kKinds), "a tensor's kind is unknown");
  tensor.kind = static_cast<CheckpointTensor::Kind>(kind - kKinds);
  for (const auto& [slot, dtype] : Object(json.at("slots"))) tensor.slots[slot] = Text(dtype);
  for (const auto& [name, scalar] : Object(json.at("scalars"))) {
    if (scalar.is_number_integer()) {
      tensor.scalars[name] = Whole(scalar);
    } else {
      tensor.scalars[name] = ParseDouble(scalar);
    }
  }
  return tensor;
}

Json EncodePiece(const StoredPiece& piece) {
  Json json;
  json["tensor"] = piece.tensor;
  json["slot"] = piece.slot;
  json["dtype"] = piece.dtype;
  json["first"] = piece.first;
  json["count"] = piece.count;
  std::string checksums;
  for (const uint64_t checksum : piece.checksums) checksums += ToHex(checksum);
  json["checksums"] = checksums;
  return json;
}

StoredPiece ParsePiece(const Json& json) {
  StoredPiece piece{Text(json.at("tensor")), Text(json.at("slot")), Text(json.at("dtype")),
                    Whole(json.at("first")), Whole(json.at("count"))};
  const std::string_view checksums = Text(json.at("checksums"));
  for (size_t at = 0; at < checksums.size(); at += kHexDigits) {
    piece.checksums.push_back(FromHex(checksums.substr(at, kHexDigits)));
  }
  return piece;
}

Json EncodeShard(const StoredShard& shard) {
  Json json;
  json["worker"] = shard.rank;
  json["header_bytes"] = shard.header_bytes;
  json["header_checksum"] = ToHex(shard.header_checksum);
  json["pieces"] = EncodeEach(shard.pieces, EncodePiece);
  return json;
}

StoredShard ParseShard(const Json& json) {
  return {Whole<int>(json.at("worker")), Whole(json.at("header_bytes")),
          FromHex(Text(json.at("header_checksum"))), ParseEach(json.at("pieces"), ParsePiece)};
}

Json EncodeModelFile(const StoredModelFile& file) {
  Json json;
  json["name"] = EncodeBytes(file.name);
  json["bytes"] = file.bytes;
  json["checksum"] = ToHex(file.checksum);
  return json;
}

StoredModelFile ParseModelFile(const Json& json) {
  return {ParseBytes(json.at("name")), Whole(json.at("bytes")), FromHex(Text(json.at("checksum")))};
}

Manifest ParseManifest(const Json& json) {
  Require(Whole(json.at("format_version")) == kCheckpointFormat, "its format_version is wrong");
  Manifest manifest{Whole(json.at("sequence")), Text(json.at("zerod_version"))};
  manifest.header.step_state = ParseStepState(json.at("step_state"));
  manifest.header.config_json = ParseBytes(json.at("config"));
  for (const auto& [key, value] : Object(json.at("job")))
    manifest.header.job[key] = ParseBytes(value);
  manifest.header.user_state = ParseBytes(json.at("user_state"));
  manifest.header.tensors = ParseEach(json.at("tensors"), ParseTensor);
  manifest.shards = ParseEach(json.at("shards"), ParseShard);
  manifest.model_files = ParseEach(json.at("model_files"), ParseModelFile);
  return manifest;
}

std::string FirstLineFor(std::string_view rest) {
  return absl::StrCat("{\"checksum\": \"", ToHex(Checksum(rest)), "\",\n");
}

// 0 if there is none, or it is absurd.
int64_t NumberAfter(std::string_view key, std::string_view text) {
  const size_t found = text.find(key);
  if (found == text.npos) return 0;
  text.remove_prefix(std::min(text.find_first_not_of(": ", found + key.size()), text.size()));
  int64_t number = 0;
  std::from_chars(text.begin(), text.end(), number);
  return number < (int64_t{1} << 53) ? number : 0;
}

}  // namespace

bool IsUtf8(std::string_view text) try {
  return !Json(text).dump().empty();
} catch (const Json::type_error&) {
  return false;
}

absl::StatusOr<Preamble> ReadPreamble(const std::filesystem::path& dir, FileSystem& system) {
  ZEROD_ASSIGN_OR_RETURN(const File file, File::Open(dir / kManifestFile, system));
  ZEROD_ASSIGN_OR_RETURN(const std::string start, file.ReadStart(kPreambleBytes));
  const Preamble preamble{NumberAfter("\"format_version\"", start),
                          NumberAfter("\"sequence\"", start)};
  if (preamble.format_version <= kCheckpointFormat) return preamble;
  return absl::UnimplementedError(absl::StrCat(
      dir.string(), " is a checkpoint of format ", preamble.format_version,
      ", and this zerod reads up to format ", kCheckpointFormat, ". Use a newer zerod"));
}

absl::StatusOr<std::string> EncodeManifest(const Manifest& manifest) try {
  Json json;
  json["zerod_version"] = manifest.zerod_version;
  json["step_state"] = EncodeStepState(manifest.header.step_state);
  json["config"] = EncodeBytes(manifest.header.config_json);
  json["job"] = Json::object();
  for (const auto& [key, value] : manifest.header.job) json["job"][key] = EncodeBytes(value);
  json["user_state"] = EncodeBytes(manifest.header.user_state);
  json["tensors"] = EncodeEach(manifest.header.tensors, EncodeTensor);
  json["shards"] = EncodeEach(manifest.shards, EncodeShard);
  json["model_files"] = EncodeEach(manifest.model_files, EncodeModelFile);
  const std::string rest = absl::StrCat(" \"format_version\": ", kCheckpointFormat,
                                        ",\n \"sequence\": ", manifest.sequence, ",",
                                        std::string_view(json.dump(1)).substr(1), "\n");
  std::string text = FirstLineFor(rest) + rest;
  if (const absl::Status limits = CheckJsonLimits(text, kMaxValues); !limits.ok()) {
    return absl::InvalidArgumentError(absl::StrCat("the manifest ", limits.message()));
  }
  if (std::ssize(text) <= kMaxManifestBytes) return text;
  return absl::InvalidArgumentError(
      absl::StrCat("the manifest would have ", text.size(), " bytes, above the limit of 256 MiB"));
} catch (const Json::type_error&) {
  return absl::InvalidArgumentError("a tensor's name, an alias or a key is not UTF-8");
}

absl::StatusOr<Manifest> DecodeManifest(std::string_view text, std::string_view name) try {
  Require(text.starts_with(FirstLineFor(text.substr(text.find('\n') + 1))),
          "its checksum does not match");
  return ParseManifest(ParseJson(text));
} catch (const std::invalid_argument& error) {
  return absl::DataLossError(absl::StrCat(name, " is damaged: ", error.what()));
} catch (const Json::exception& error) {
  return absl::DataLossError(absl::StrCat(name, " is damaged: ", error.what()));
}

absl::StatusOr<Manifest> ReadManifest(const std::filesystem::path& dir, FileSystem& system) {
  ZEROD_RETURN_IF_ERROR(ReadPreamble(dir, system).status());
  ZEROD_ASSIGN_OR_RETURN(const std::string text,
                         ReadFile(dir / kManifestFile, kMaxManifestBytes, system));
  return DecodeManifest(text, (dir / kManifestFile).native());
}

std::string EncodeShardRecord(std::string_view save, const StoredShard& shard) {
  return absl::StrCat(save, "\n", EncodeShard(shard).dump());
}

absl::StatusOr<StoredShard> ParseShardRecord(std::string_view save, std::string_view record) try {
  Require(record.starts_with(absl::StrCat(save, "\n")), "it is not of this save");
  return ParseShard(ParseJson(record.substr(save.size())));
} catch (const std::exception& error) {
  return absl::InvalidArgumentError(absl::StrCat("a rank's record is wrong: ", error.what()));
}

}  // namespace zerod

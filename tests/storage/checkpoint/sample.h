#ifndef ZEROD_TESTS_STORAGE_CHECKPOINT_SAMPLE_H_
#define ZEROD_TESTS_STORAGE_CHECKPOINT_SAMPLE_H_

#include <algorithm>
#include <map>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "core/status_macros.h"
#include "storage/checkpoint/checkpoint_root.h"
#include "storage/safetensors.h"

namespace zerod {

// A job's state with every kind of tensor, whose bytes follow from the step. The stored fixture is
// Sample(5), so what this builds must not change.
struct Sample {
  explicit Sample(int64_t step, int64_t rows = 3) {
    using Kind = CheckpointTensor::Kind;
    header = {.step_state = {step, step - 1, 1, {0.1, 2, 3}},
              .config_json = R"({"train_batch_size": 12})",
              .job = {{"data_fingerprint", "é"}, {"model_dir", "/not-utf-8/\xff"}},
              .user_state = std::string("\0\x80 state", 8),
              .tensors = {{"embed.weight",
                           {"head.weight"},
                           {rows, 5},
                           Kind::kParameter,
                           {{"step", step}, {"amax", 2.0}},
                           {{"value", "F32"}, {"exp_avg", "F32"}}},
                          {"frozen", {}, {7}, Kind::kFrozenParameter, {}, {{"value", "BF16"}}},
                          {"empty", {}, {4, 0}, Kind::kParameter, {}, {{"value", "F32"}}},
                          {"mask", {}, {5}, Kind::kBuffer, {}, {{"value", "U8"}}},
                          {"count", {}, {}, Kind::kBuffer, {}, {{"value", "I64"}}}}};
    std::mt19937 random(step);
    for (const CheckpointTensor& tensor : header.tensors) {
      for (const auto& [slot, dtype] : tensor.slots) {
        std::string& content = bytes[{tensor.name, slot}];
        content.resize(tensor.numel() * ElementBytes(dtype));
        for (char& byte : content) byte = static_cast<char>(random());
      }
    }
  }

  // Each worker's pieces, with every slot cut at random.
  std::vector<std::vector<ShardPiece>> Cut(int workers) const {
    std::mt19937 random(workers);
    std::vector<std::vector<ShardPiece>> shards(workers);
    for (const CheckpointTensor& tensor : header.tensors) {
      for (const auto& [slot, dtype] : tensor.slots) {
        std::vector<int64_t> cuts = {0, tensor.numel()};
        for (int i = 0; i < workers; ++i) cuts.push_back(random() % (tensor.numel() + 1));
        std::ranges::sort(cuts);
        const int64_t width = ElementBytes(dtype);
        for (int i = 0; i <= workers; ++i) {
          shards[i % workers].push_back(
              {tensor.name, slot, dtype, cuts[i],
               std::span(bytes.at({tensor.name, slot}))
                   .subspan(cuts[i] * width, (cuts[i + 1] - cuts[i]) * width)});
        }
      }
    }
    return shards;
  }

  // The calls that a job makes.
  absl::Status Save(const CheckpointRoot& root, const std::string& tag, int workers = 2,
                    const ModelFiles& model_files = {}) const {
    const SaveId id{tag, "1"};
    std::vector<std::string> records;
    for (const std::vector<ShardPiece>& pieces : Cut(workers)) {
      absl::StatusOr<std::string> record = root.WriteShard(id, std::ssize(records), pieces);
      if (!record.ok()) root.Discard(id).IgnoreError();
      ZEROD_ASSIGN_OR_RETURN(records.emplace_back(), std::move(record));
    }
    return root.Publish(id, header, records, model_files);
  }

  absl::Status IsIn(const absl::StatusOr<Checkpoint>& checkpoint) const {
    ZEROD_RETURN_IF_ERROR(checkpoint.status());
    if (checkpoint->header() != header) return absl::InternalError("the header differs");
    for (const auto& [key, content] : bytes) {
      std::string read(content.size(), '\0');
      ZEROD_RETURN_IF_ERROR(checkpoint->Read(key.first, key.second, 0, read));
      if (read != content) return absl::InternalError(key.first + " differs");
    }
    return checkpoint->Verify();
  }

  CheckpointHeader header;
  std::map<std::pair<std::string, std::string>, std::string> bytes;  // By name and slot.
};

// Newest first, with a '!' after those that do not open.
inline std::string Tags(const CheckpointRoot& root) {
  std::string tags;
  const std::vector<CheckpointRoot::Entry> entries = root.List().value();
  for (const auto& [tag, checkpoint] : entries) {
    absl::StrAppend(&tags, tags.empty() ? "" : " ", tag, checkpoint.ok() ? "" : "!");
  }
  return tags;
}

}  // namespace zerod

#endif  // ZEROD_TESTS_STORAGE_CHECKPOINT_SAMPLE_H_

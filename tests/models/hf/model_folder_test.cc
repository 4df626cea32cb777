#include "models/hf/model_folder.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstring>
#include <future>
#include <limits>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/notification.h"
#include "models/hf/export_model.h"
#include "models/hf/folder_layout.h"
#include "models/hf/weights_digest.h"
#include "storage/files.h"
#include "storage/safetensors.h"
#include "tests/support/fails_with.h"
#include "tests/support/model_fixture.h"
#include "tests/support/temp_dir.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

absl::Status ReadOnes(const std::string&, int64_t, std::span<float> out) {
  std::ranges::fill(out, 1);
  return absl::OkStatus();
}

WeightReader ReaderOf(const fs::path& dir) {
  return std::bind_front(&ModelWeights::Read,
                         ModelWeights::Open(dir, ReadModelSpec(dir).value()).value());
}

class ModelFolderTest : public testing::Test {
 protected:
  absl::Status Open() { return ModelWeights::Open(source_, spec_).status(); }

  // Stores the model's tensors, all zero, after `edit` has changed their list.
  absl::Status OpenEdited(const std::function<void(std::vector<StoredTensor>&)>& edit) {
    std::vector<StoredTensor> tensors;
    for (const ParameterSpec& parameter : ListParameters(spec_)) {
      tensors.push_back({parameter.name, "F32", parameter.shape});
    }
    edit(tensors);
    std::string bytes = EncodeSafetensorsHeader(tensors);
    for (const StoredTensor& tensor : tensors) bytes.append(4 * tensor.numel(), '\0');
    dir_.Write("source/model.safetensors", bytes);
    return Open();
  }

  absl::Status Export(const WeightReader& read, Precision precision = Precision::kFp32) {
    return ExportModel(spec_, read, source_, precision, dir_ / "out/model").status();
  }

  TempDir dir_;
  ModelSpec spec_ = ModelFixture::Gpt2().Spec();
  fs::path source_ = ModelFixture::Gpt2().Write(dir_ / "source");
};

TEST_F(ModelFolderTest, ReadsAnyRangeFromOneFileOrSeveral) {
  for (const auto& [files, dtype] : {std::pair(1, "F32"), std::pair(3, "F64")}) {
    ModelFixture model = ModelFixture::Llama();
    model.config["vocab_size"] = "5000";  // More than one buffer.
    model.files = files;
    model.dtype = dtype;
    const WeightReader read = ReaderOf(model.Write(dir_ / dtype));
    for (const ParameterSpec& parameter : ListParameters(model.Spec())) {
      std::vector<float> all(parameter.numel());
      FillPseudoRandom(parameter, all);
      std::vector<float> tail(all.size() - 5);
      ASSERT_EQ(read(parameter.name, 5, tail), absl::OkStatus());
      EXPECT_TRUE(std::ranges::equal(tail, std::span(all).subspan(5))) << parameter.name;
      EXPECT_TRUE(absl::IsOutOfRange(read(parameter.name, 6, tail)));
    }
  }
}

TEST_F(ModelFolderTest, AcceptsBareNamesBuffersAndATiedHead) {
  EXPECT_EQ(OpenEdited([](std::vector<StoredTensor>& tensors) {
              for (StoredTensor& tensor : tensors) tensor.name.erase(0, strlen("transformer."));
              tensors.push_back({"h.0.attn.bias", "I32", {1, 1, 64, 64}});
              tensors.push_back({"h.0.attn.masked_bias", "F32", {}});
              tensors.push_back({"lm_head.weight", "F32", {257, 32}});
            }),
            absl::OkStatus());
  EXPECT_EQ(OpenEdited([](auto& tensors) {
              std::ranges::find(tensors, "transformer.wte.weight", &StoredTensor::name)->name =
                  "lm_head.weight";
            }),
            absl::OkStatus());
}

TEST_F(ModelFolderTest, NamesATensorThatDoesNotFit) {
  const std::string first = ListParameters(spec_)[0].name;
  EXPECT_TRUE(FailsWith(OpenEdited([](auto& all) { all.erase(all.begin()); }), "lack " + first));
  EXPECT_TRUE(
      FailsWith(OpenEdited([](auto& all) { all[0].shape = {2}; }), first + " has shape [2]"));
  EXPECT_TRUE(FailsWith(OpenEdited([](auto& all) { all[0].dtype = "I32"; }), "has type I32"));
  EXPECT_TRUE(FailsWith(OpenEdited([](auto& all) { all.push_back({"score.weight", "F32", {2}}); }),
                        "holds score.weight"));
  EXPECT_TRUE(FailsWith(OpenEdited([](auto& all) { all.push_back({"wte.weight", "F32", {2}}); }),
                        "stored twice"));

  ModelFixture llama = ModelFixture::Llama();
  source_ = llama.Write(dir_ / "untied");
  llama.config["tie_word_embeddings"] = "true";
  spec_ = llama.Spec();
  EXPECT_TRUE(FailsWith(Open(), "lm_head.weight differs from the embedding"));
}

TEST_F(ModelFolderTest, SaysWhyTheWeightsCannotBeRead) {
  const fs::path weights = source_ / "model.safetensors";
  for (const uintmax_t size : std::vector<uintmax_t>{fs::file_size(weights) - 1, 100, 0}) {
    fs::resize_file(weights, size);
    EXPECT_TRUE(FailsWith(Open(), "model.safetensors is truncated"));
  }
  dir_.Write(weights, "version https://git-lfs.github.com/spec/v1\noid sha256:0\n");
  EXPECT_TRUE(FailsWith(Open(), "Git LFS pointer"));
  dir_.Write(weights, "<!doctype html>");
  EXPECT_TRUE(FailsWith(Open(), "not a valid safetensors file"));
  fs::remove(weights);
  EXPECT_TRUE(FailsWith(Open(), "--from-scratch"));
  dir_.Write("source/pytorch_model.bin", "PK");
  EXPECT_TRUE(FailsWith(Open(), "only as a pickle"));
  dir_.Write("source/model.safetensors.index.json", R"({"weight_map": {"a": "1.safetensors"}})");
  EXPECT_TRUE(FailsWith(Open(), "1.safetensors is missing"));
  dir_.Write("source/model.safetensors.index.json", R"({"weight_map": {"a": "../1.safetensors"}})");
  EXPECT_TRUE(FailsWith(Open(), "in the same folder"));
  EXPECT_TRUE(FailsWith(ReadModelSpec(dir_.path()).status(), "has no config.json"));
}

TEST_F(ModelFolderTest, RefusesAHeaderThatDoesNotDescribeItsFile) {
  const auto entry = [](const char* dtype, const char* shape, const char* offsets) {
    return absl::StrCat(R"({"dtype": ")", dtype, R"(", "shape": [)", shape,
                        R"(], "data_offsets": [)", offsets, "]}");
  };
  const std::pair<std::string, std::string_view> cases[] = {
      {"7", "lacks a valid"},
      {entry("F32", "-2", "0, 8"), "lacks a valid"},
      {entry("F31", "2", "0, 8"), "unknown type F31"},
      {entry("F32", "3", "0, 8"), "has 8 bytes, but its shape needs 12"},
      {entry("F32", "4294967296, 4294967296", "0, 0"), "too large"},
      {entry("F32", "1", "4, 8"), "follows a gap"},
      {entry("F32", "2", "0, 8") + ", \"b\": " + entry("F32", "1", "4, 8"), "b overlaps"},
      {entry("F32", "1", "0, 4"), "bytes after its last tensor"},
      {"", "not a JSON object"}};
  for (const auto& [tensor, problem] : cases) {
    const std::string header = absl::StrCat("{\"a\": ", tensor, "}");
    const uint64_t size = header.size();
    dir_.Write("source/model.safetensors",
               absl::StrCat(AsBytes(std::span(&size, 1)), header, "12345678"));
    EXPECT_TRUE(FailsWith(Open(), problem));
  }
}

TEST_F(ModelFolderTest, AnExportReadsBackAndHashesWithTheSameCalls) {
  ModelFixture model = ModelFixture::Llama();
  model.config["vocab_size"] = "40000";  // More than one piece.
  source_ = model.Write(dir_ / "llama");
  spec_ = model.Spec();
  dir_.Write("llama/chat_template.jinja", "{{ messages }}");
  std::vector<std::tuple<std::string, int64_t, size_t>> calls;
  const WeightReader stored = ReaderOf(source_);
  const WeightReader read = [&](const std::string& name, int64_t offset, std::span<float> out) {
    calls.emplace_back(name, offset, out.size());
    EXPECT_LE(out.size_bytes(), 4 << 20);
    return stored(name, offset, out);
  };
  const std::string hash = HashWeights(spec_, read).value();
  const auto calls_to_hash = std::exchange(calls, {});
  EXPECT_TRUE(std::ranges::is_sorted(calls_to_hash));
  EXPECT_EQ(ExportModel(spec_, read, source_, Precision::kFp32, dir_ / "out/").value(), hash);
  EXPECT_TRUE(calls == calls_to_hash);
  EXPECT_EQ(HashWeights(spec_, ReaderOf(dir_ / "out")).value(), hash);
  EXPECT_NE(HashWeights(spec_, ReadOnes).value(), hash);
  EXPECT_EQ(ReadFile(dir_ / "out/chat_template.jinja").value(), "{{ messages }}");
  EXPECT_EQ(ReadFile(dir_ / "out/tokenizer.json"), ReadFile(source_ / "tokenizer.json"));
}

TEST_F(ModelFolderTest, TheHashOfGivenWeightsNeverChanges) {
  EXPECT_EQ(HashWeights(spec_, ReadOnes).value(), "dac11351a3e248f6aafffc03e625c8cc");
}

TEST_F(ModelFolderTest, SixteenBitsRoundToNearestEven) {
  const auto stored = [&](float value, Precision precision) {
    const WeightReader read = [&](const std::string&, int64_t, std::span<float> out) {
      std::ranges::fill(out, value);
      return absl::OkStatus();
    };
    EXPECT_EQ(Export(read, precision), absl::OkStatus());
    float result = 0;
    EXPECT_EQ(ReaderOf(dir_ / "out/model")("transformer.ln_f.bias", 0, {&result, 1}),
              absl::OkStatus());
    return result;
  };
  EXPECT_EQ(stored(0x1.01p0F, Precision::kBf16), 1);
  EXPECT_EQ(stored(-0x1.03p0F, Precision::kBf16), -0x1.04p0F);
  EXPECT_EQ(stored(0x1.0101p0F, Precision::kBf16), 0x1.02p0F);
  EXPECT_EQ(stored(0x1.002p0F, Precision::kFp16), 1);
  EXPECT_EQ(stored(-0x1.006p0F, Precision::kFp16), -0x1.008p0F);
  EXPECT_EQ(stored(0x1p-25F, Precision::kFp16), 0);
  EXPECT_EQ(stored(-0x3p-25F, Precision::kFp16), -0x1p-23F);
  EXPECT_EQ(stored(65519, Precision::kFp16), 65504);
  EXPECT_TRUE(std::isnan(stored(std::numeric_limits<float>::quiet_NaN(), Precision::kFp16)));
  EXPECT_TRUE(
      absl::StrContains(ReadFile(dir_ / "out/model/config.json").value(), R"("dtype": "float16")"));
}

TEST_F(ModelFolderTest, AFailedExportLeavesTheOldModel) {
  ASSERT_EQ(Export(ReadOnes), absl::OkStatus());
  const WeightReader too_large = [](const std::string& name, int64_t, std::span<float> out) {
    std::ranges::fill(out, name == "transformer.wpe.weight" ? 65520 : 0);
    return absl::OkStatus();
  };
  EXPECT_TRUE(FailsWith(Export(too_large, Precision::kFp16), "transformer.wpe.weight holds 65520",
                        absl::StatusCode::kOutOfRange));
  EXPECT_EQ(HashWeights(spec_, ReaderOf(dir_ / "out/model")), HashWeights(spec_, ReadOnes));
  EXPECT_EQ(std::distance(fs::directory_iterator(dir_ / "out"), {}), 1);
}

TEST_F(ModelFolderTest, AnExportReplacesAModelAndKeepsTheUsersFiles) {
  ModelFixture sharded = ModelFixture::Gpt2();
  sharded.files = 2;
  source_ = sharded.Write(dir_ / "out/model");
  dir_.Write("out/model/notes/eval.txt", "mine");
  dir_.Write("out/.model.partial-0/model.safetensors", "left by a killed export");
  const absl::StatusOr<std::string> hash = HashWeights(spec_, ReaderOf(source_));
  ASSERT_EQ(Export(ReaderOf(source_)), absl::OkStatus());
  EXPECT_EQ(HashWeights(spec_, ReaderOf(source_)), hash);
  EXPECT_EQ(ReadFile(source_ / "notes/eval.txt").value(), "mine");
  EXPECT_FALSE(fs::exists(source_ / "model-00001-of-00002.safetensors"));
  EXPECT_FALSE(fs::exists(source_ / "model.safetensors.index.json"));
  EXPECT_EQ(std::distance(fs::directory_iterator(dir_ / "out"), {}), 1);
}

TEST_F(ModelFolderTest, AnExportThatIsTakenForAbandonedPublishesNoPartOfItself) {
  const fs::path model = dir_ / "out/model";
  ASSERT_EQ(Export(ReadOnes), absl::OkStatus());
  // So many that the export is still writing them when its folder goes.
  for (int i = 0; i < 50; ++i) {
    dir_.Write(absl::StrCat("source/additional_chat_templates/", i, ".jinja"), "{{ messages }}");
  }
  const std::vector<std::string> old_files = ListModelFiles(model);
  const auto has_begun = [&] {
    return std::ranges::any_of(
        FileSystem::Real().List(dir_ / "out").value(), [&](const std::string& name) {
          return name != "model" && IsFile(dir_ / "out" / name / kConfigFile);
        });
  };

  absl::Notification swept;
  const WeightReader waits = [&](const std::string& name, int64_t offset, std::span<float> out) {
    swept.WaitForNotification();
    return ReadOnes(name, offset, out);
  };
  std::future<absl::Status> late = std::async(std::launch::async, [&] { return Export(waits); });
  while (!has_begun()) {
    if (late.wait_for(std::chrono::microseconds(100)) == std::future_status::ready) break;
  }
  StagedPath::For(model).value().RemoveAbandoned();
  swept.Notify();
  EXPECT_FALSE(late.get().ok());
  EXPECT_EQ(ListModelFiles(model), old_files);
  EXPECT_EQ(HashWeights(spec_, ReaderOf(model)), HashWeights(spec_, ReadOnes));
}

TEST_F(ModelFolderTest, AnExportDoesNotReplaceWhatIsNoModel) {
  const fs::path file = dir_.Write("out/model/config.json", "of something else");
  EXPECT_TRUE(FailsWith(Export(ReadOnes), "is not a model folder"));
  EXPECT_EQ(ReadFile(file).value(), "of something else");
}

TEST(WeightsDigest, SeesEveryValueHoweverTheReadingIsShared) {
  const ModelSpec spec = ModelFixture::Gpt2().Spec();
  float last = 1;
  const WeightReader read = [&](const std::string& name, int64_t, std::span<float> out) {
    std::ranges::fill(out, 1);
    if (name.ends_with("wpe.weight")) out.back() = last;
    return absl::OkStatus();
  };
  const uint64_t whole = DigestWeights(spec, read, 0, 1).value();
  EXPECT_EQ(DigestWeights(spec, read, 0, 2).value() + DigestWeights(spec, read, 1, 2).value(),
            whole);
  last = 2;
  EXPECT_NE(DigestWeights(spec, read, 0, 1).value(), whole);
}

}  // namespace
}  // namespace zerod

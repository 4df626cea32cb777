#include <gtest/gtest.h>
#include <sys/resource.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "models/hf/export_checkpoint.h"
#include "models/hf/folder_layout.h"
#include "models/hf/job_files.h"
#include "models/hf/model_folder.h"
#include "models/spec/lora_layout.h"
#include "storage/checkpoint/checkpoint_root.h"
#include "storage/files.h"
#include "storage/safetensors.h"
#include "tests/support/fails_with.h"
#include "tests/support/model_fixture.h"
#include "tests/support/paths.h"
#include "tests/support/process.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

std::string HashOfFolder(const fs::path& dir) {
  const ModelSpec spec = ReadModelSpec(dir).value();
  return HashWeights(spec,
                     std::bind_front(&ModelWeights::Read, ModelWeights::Open(dir, spec).value()))
      .value();
}

testing::AssertionResult Ended(const ProcessResult& result, int exit_code, std::string_view text) {
  if (result.exit_code == exit_code && absl::StrContains(result.output(), text)) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "status " << result.exit_code << ": " << result.output();
}

class ExportTest : public testing::Test {
 protected:
  ExportTest() { model_.files = 0; }

  // Every slot holds the start of `values_`. Workers 0 and 1 have the weights, and 2 the moments.
  void Save(int64_t step, const std::function<void(CheckpointHeader&)>& edit = [](auto&) {}) {
    CheckpointHeader header{.step_state = {step}, .job = {{"model_config", model_.ConfigJson()}}};
    std::vector<ParameterSpec> parameters = ListParameters(model_.Spec());
    for (const LoraLayer& layer : adapters_)
      parameters.insert(parameters.end(), {layer.a, layer.b});
    values_.resize(std::ranges::max(parameters, {}, &ParameterSpec::numel).numel());
    FillPseudoRandom({.name = absl::StrCat(step)}, values_);
    std::vector<ShardPiece> shards[3];
    for (const ParameterSpec& parameter : parameters) {
      const std::string_view bytes = AsBytes(std::span(values_).first(parameter.numel()));
      const int64_t cut = parameter.numel() / 3;
      header.tensors.push_back({.name = parameter.name,
                                .shape = parameter.shape,
                                .slots = {{"value", "F32"}, {"exp_avg", "U8"}}});
      shards[0].push_back({parameter.name, "value", "F32", 0, bytes.substr(0, 4 * cut)});
      shards[1].push_back({parameter.name, "value", "F32", cut, bytes.substr(4 * cut)});
      shards[2].push_back({parameter.name, "exp_avg", "U8", 0, bytes.substr(0, parameter.numel())});
    }
    edit(header);
    const SaveId id{absl::StrCat("step-", step), "1"};
    std::vector<std::string> records;
    for (const auto& pieces : shards) {
      records.push_back(root_.WriteShard(id, std::ssize(records), pieces).value());
    }
    const fs::path source = model_.Write(dir_ / "source");
    dir_.Write("source/additional_chat_templates/tools.jinja", "{{ tools }}");
    ASSERT_EQ(root_.Publish(id, header, records, {source, ListModelFiles(source)}),
              absl::OkStatus());
    fs::remove_all(source);
  }

  std::string HashOfLastSave() {
    return HashWeights(model_.Spec(),
                       [&](const std::string&, int64_t offset, std::span<float> out) {
                         std::copy_n(values_.begin() + offset, out.size(), out.begin());
                         return absl::OkStatus();
                       })
        .value();
  }

  void ZeroShard(const std::string& tag, int worker) {
    const fs::path file = root_.dir() / tag / absl::StrCat("shard-0000", worker, ".safetensors");
    const uintmax_t size = fs::file_size(file);
    fs::resize_file(file, 0);
    fs::resize_file(file, size);
  }

  ProcessResult Export(const fs::path& source, const std::string& dtype = "fp32") {
    return RunProcess(
        {BuiltProgram("zerod"), "export", source, "--out", out_, "--export-dtype", dtype});
  }

  TempDir dir_;
  ModelFixture model_ = ModelFixture::Llama();
  std::vector<LoraLayer> adapters_;
  std::vector<float> values_;
  const CheckpointRoot root_{dir_ / "run/checkpoints"};
  const fs::path out_ = dir_ / "out";
};

TEST_F(ExportTest, ACheckpointARootOrARunBecomesAModelWithNoModelFolder) {
  Save(9);
  Save(2);
  for (const fs::path& source : {root_.dir() / "step-2/", root_.dir(), dir_ / "run"}) {
    fs::remove_all(out_);
    EXPECT_TRUE(Ended(Export(source), 0, HashOfLastSave()));
    EXPECT_EQ(HashOfFolder(out_), HashOfLastSave());
  }
  EXPECT_EQ(ListModelFiles(out_), (std::vector<std::string>{"additional_chat_templates/tools.jinja",
                                                            "config.json", "tokenizer.json"}));
  EXPECT_TRUE(Ended(Export(root_.dir(), "bf16"), 0, HashOfLastSave()));
  EXPECT_EQ(ReadSafetensorsHeader(File::Open(out_ / kWeightsFile).value())->at(0).dtype, "BF16");
}

TEST_F(ExportTest, TheJobsChatTemplateReplacesTheModels) {
  Save(1, [](CheckpointHeader& header) { header.job["chat_template"] = "{{ own }}"; });
  ASSERT_TRUE(Ended(Export(root_.dir()), 0, "step 1"));
  EXPECT_EQ(ListModelFiles(out_),
            (std::vector<std::string>{"chat_template.jinja", "config.json", "tokenizer.json"}));
  EXPECT_EQ(ReadFile(out_ / "chat_template.jinja").value(), "{{ own }}");
}

TEST_F(ExportTest, GenerationAlsoStopsWhereTheAnswersDid) {
  Save(1, [](CheckpointHeader& header) { header.job["end_tokens"] = "7 256"; });
  ASSERT_TRUE(Ended(Export(root_.dir()), 0, "step 1"));
  const auto ends = [](const std::string& text) {
    return nlohmann::json::parse(text).at("eos_token_id").dump();
  };
  EXPECT_EQ(ends(ReadFile(out_ / "generation_config.json").value()), "[256,7]");

  const auto changed = [](const std::string& text) {
    return WithJobsChatSettings({{"generation_config.json", text}}, {.end_tokens = {2}})
        .begin()
        ->second;
  };
  EXPECT_EQ(ends(changed(R"({"eos_token_id": 0})")), "[0,2]");
  EXPECT_EQ(ends(changed(R"({"eos_token_id": [5, 1]})")), "[5,1,2]");
  EXPECT_EQ(changed(R"({"eos_token_id": 2})"), R"({"eos_token_id": 2})");
}

TEST_F(ExportTest, AnAdapterOnRandomWeightsNamesNoBase) {
  const std::string config = R"({"train_batch_size": 1, "zerod": {"lora": {"rank": 2}}})";
  adapters_ = ListLoraLayers(model_.Spec(), ParseConfig(config, 1).value().lora).value();
  for (const bool from_scratch : {false, true}) {
    Save(from_scratch ? 2 : 1, [&](CheckpointHeader& header) {
      header.config_json = config;
      header.job["model_dir"] = "/base";
      header.job["from_scratch"] = from_scratch ? "true" : "false";
    });
    fs::remove_all(out_);
    ASSERT_TRUE(Ended(Export(root_.dir()), 0, "step"));
    EXPECT_TRUE(absl::StrContains(
        ReadFile(out_ / kAdapterDir / kAdapterConfigFile).value(),
        absl::StrCat(R"("base_model_name_or_path": )", from_scratch ? "null" : R"("/base")")));
  }
}

TEST_F(ExportTest, ADamagedLatestIsPassedOverWithAReason) {
  Save(1);
  const std::string hash = HashOfLastSave();
  Save(2);
  ZeroShard("step-2", 1);
  EXPECT_TRUE(Ended(Export(root_.dir() / "step-2"), 2, "shard-00001.safetensors is damaged"));
  EXPECT_FALSE(fs::exists(out_));
  EXPECT_TRUE(Ended(Export(root_.dir()), 0, "passing over checkpoint step-2"));
  EXPECT_EQ(HashOfFolder(out_), hash);
  ZeroShard("step-1", 0);
  EXPECT_TRUE(Ended(Export(root_.dir()), 2, "no good checkpoint"));
  EXPECT_EQ(HashOfFolder(out_), hash);
}

TEST_F(ExportTest, WhatCannotBeExportedIsNamed) {
  EXPECT_TRUE(Ended(Export(dir_ / "nowhere"), 2, "no checkpoint folder"));
  EXPECT_TRUE(Ended(Export(dir_.path()), 2, "has no checkpoint"));
  EXPECT_TRUE(Ended(Export(dir_.path(), "int8"), 2, "zerod export --help"));
  Save(1, [](CheckpointHeader& header) { header.job.clear(); });
  EXPECT_TRUE(Ended(Export(root_.dir()), 2, "no Hugging Face config"));
  Save(1, [](CheckpointHeader& header) { header.tensors[0].shape.push_back(1); });
  EXPECT_TRUE(Ended(Export(root_.dir()), 2, "as its model needs"));
  Save(1, [](CheckpointHeader& header) { header.tensors.push_back({"adapter"}); });
  EXPECT_TRUE(Ended(Export(root_.dir()), 2, "no place for adapter"));
  EXPECT_FALSE(fs::exists(out_));
}

TEST_F(ExportTest, ACancelledExportLeavesNothing) {
  Save(1);
  const ExportOptions options{.source = root_.dir(),
                              .out = out_,
                              .cancelled = [calls = 0]() mutable { return ++calls > 3; }};
  EXPECT_TRUE(absl::IsCancelled(ExportCheckpoint(options).status()));
  EXPECT_EQ(FileSystem::Real().List(dir_.path()).value(), std::vector<std::string>{"run"});
}

TEST_F(ExportTest, ALargeModelIsSplitIntoFilesWithTheSameHash) {
  Save(1);
  const auto weight_files = [&](int64_t limit) {
    EXPECT_EQ(ExportCheckpoint({root_.dir(), out_, Precision::kFp32, limit}).value().weights_hash,
              HashOfLastSave());
    EXPECT_EQ(HashOfFolder(out_), HashOfLastSave());
    std::vector<std::string> names = FileSystem::Real().List(out_).value();
    std::erase_if(names, [](const std::string& name) { return !name.ends_with(".safetensors"); });
    for (const std::string& name : names) {
      const File file = File::Open(out_ / name).value();
      const std::vector<StoredTensor> tensors = ReadSafetensorsHeader(file).value();
      EXPECT_TRUE(tensors.size() == 1 || file.size() - tensors[0].file_offset <= limit);
    }
    return names.size();
  };
  EXPECT_GT(weight_files(30'000), 4);
  EXPECT_EQ(weight_files(4 * CountParameters(model_.Spec()) - 1), 2);
  EXPECT_EQ(weight_files(4 * CountParameters(model_.Spec())), 1);
  EXPECT_FALSE(fs::exists(out_ / kWeightsIndexFile));
}

TEST_F(ExportTest, MemoryDoesNotGrowWithTheModelAndMomentsAreNotRead) {
  const auto peak_mib = [] {
    rusage usage{};
    getrusage(RUSAGE_CHILDREN, &usage);
    return usage.ru_maxrss >> 10;
  };
  Save(1);
  ASSERT_TRUE(Ended(Export(root_.dir()), 0, "step 1"));
  const int64_t of_a_tiny_model = peak_mib();

  model_.config["hidden_size"] = "1024";
  model_.config["intermediate_size"] = "2048";  // Tensors of 8 MiB.
  model_.config["num_hidden_layers"] = "8";
  ASSERT_GE(4 * CountParameters(model_.Spec()), 256 << 20);
  Save(2);
  ZeroShard("step-2", 2);
  ASSERT_TRUE(absl::IsDataLoss(root_.Open("step-2")->Verify()));
  ASSERT_TRUE(Ended(Export(root_.dir() / "step-2", "bf16"), 0, HashOfLastSave()));
  RecordProperty("tiny_model_mib", of_a_tiny_model);
  RecordProperty("large_model_mib", peak_mib());
  EXPECT_LE(peak_mib(), of_a_tiny_model + 16);
  EXPECT_LE(peak_mib(), 96);
}

}  // namespace
}  // namespace zerod

#include <gtest/gtest.h>

#include <bit>
#include <thread>

#include "absl/strings/str_replace.h"
#include "storage/files.h"
#include "storage/hasher.h"
#include "tests/storage/checkpoint/memory_file_system.h"
#include "tests/storage/checkpoint/sample.h"
#include "tests/support/fails_with.h"
#include "tests/support/paths.h"
#include "tests/support/temp_dir.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;
using enum absl::StatusCode;

constexpr int64_t kMiB = 1 << 20;
constexpr int64_t kLargeRows = 400'003;  // Slots of 7.6 MiB.

class CheckpointTest : public testing::Test {
 protected:
  Checkpoint Save(const std::string& tag, const Sample& sample = Sample(1),
                  const ModelFiles& files = {}) {
    EXPECT_EQ(sample.Save(root_, tag, 2, files), absl::OkStatus());
    return root_.Open(tag).value();
  }

  // As a writer with a bug would have it: wrong, but with a good checksum.
  void EditManifest(const std::string& tag, std::string_view from, std::string_view to) {
    std::string& text = system_.Bytes(root_.dir() / tag / "manifest.json");
    const std::string rest = absl::StrReplaceAll(text.substr(text.find('\n') + 1), {{from, to}});
    text = absl::StrCat(R"({"checksum": ")", absl::Hex(Checksum(rest), absl::kZeroPad16), "\",\n",
                        rest);
  }

  ModelFiles Tokenizer() {
    EXPECT_EQ(WriteNewFile("/tokenizer.json", "{}", system_), absl::OkStatus());
    return {"/", {"tokenizer.json"}};
  }

  MemoryFileSystem system_;
  const CheckpointRoot root_{"/root", system_};
};

TEST(CheckpointOnDiskTest, ThreadsSaveAndReadAnyRangeWhateverTheCuts) {
  const TempDir dir;
  const CheckpointRoot root(dir / "run/checkpoints/");
  const Sample sample(1, kLargeRows);
  for (const int workers : {1, 4, 70}) {
    const auto shards = sample.Cut(workers);
    std::vector<std::string> records(workers);
    std::vector<std::jthread> threads;
    threads.reserve(workers);
    for (int i = 0; i < workers; ++i) {
      threads.emplace_back(
          [&, i] { records[i] = root.WriteShard({"a", "1"}, i, shards[i]).value(); });
    }
    threads.clear();
    ASSERT_EQ(root.Publish({"a", "1"}, sample.header, records), absl::OkStatus());
    const Checkpoint checkpoint = root.Open("a").value();
    EXPECT_EQ(sample.IsIn(checkpoint), absl::OkStatus());
    for (int seed = 0; seed < 3; ++seed) {
      threads.emplace_back([&, seed] {
        std::mt19937 random(seed);
        const std::string& all = sample.bytes.at({"embed.weight", "exp_avg"});
        for (int i = 0; i < 50; ++i) {
          const size_t offset = random() % (all.size() / 4 + 1);
          const std::string expected =
              all.substr(4 * offset, 4 * (random() % (1U << (random() % 21))));
          std::string read(expected.size(), '\0');
          EXPECT_EQ(checkpoint.Read("head.weight", "exp_avg", offset, read), absl::OkStatus());
          EXPECT_TRUE(read == expected) << offset;
        }
      });
    }
    threads.clear();
  }
  EXPECT_EQ(FileSystem::Real().List(root.dir()).value(), std::vector<std::string>{"a"});
}

TEST(CheckpointOnDiskTest, FormatOneOpensForEver) {
  const auto checkpoint = Checkpoint::Open(SourcePath("tests/fixtures/checkpoint_v1"));
  ASSERT_EQ(Sample(5).IsIn(checkpoint), absl::OkStatus());
  EXPECT_EQ(checkpoint->zerod_version(), "0.1.0");
  EXPECT_EQ(checkpoint->ReadModelFiles().value().at("tokenizer.json"), "{}\n");
}

TEST(CheckpointOnDiskTest, RetentionDoesNotKeepALinkInPlaceOfAFolder) {
  const TempDir dir;
  const CheckpointRoot root(dir.path());
  ASSERT_EQ(Sample(1).Save(root, "step-1"), absl::OkStatus());
  ASSERT_EQ(Sample(2).Save(root, "a"), absl::OkStatus());
  fs::create_symlink("a", dir / "step-2");
  EXPECT_TRUE(root.Retain("step-", 1).value().empty());
  EXPECT_EQ(Tags(root), "step-2 a step-1");
}

TEST_F(CheckpointTest, EveryBitOfANumberSurvives) {
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed)
  std::vector<uint64_t> patterns = {0, 1, 1ULL << 63, 0x7ffULL << 52, 0xfff8000000000123};
  std::generate_n(std::back_inserter(patterns), 2000, random);
  Sample sample(1);
  auto& scalars = sample.header.tensors[0].scalars;
  for (const uint64_t bits : patterns) {
    scalars[absl::StrCat("d", bits)] = std::bit_cast<double>(bits);
    scalars[absl::StrCat("i", bits)] = std::bit_cast<int64_t>(bits);
  }
  const auto read = Save("a", sample).header().tensors[0].scalars;
  for (const uint64_t bits : patterns) {
    EXPECT_EQ(std::bit_cast<uint64_t>(std::get<double>(read.at(absl::StrCat("d", bits)))), bits);
    EXPECT_EQ(std::get<int64_t>(read.at(absl::StrCat("i", bits))), std::bit_cast<int64_t>(bits));
  }
}

TEST_F(CheckpointTest, NarrowFloatsAreWidenedAndWrongReadsAreNamed) {
  Sample sample(1);
  sample.header.tensors[1].shape = {700'001};
  std::vector<uint16_t> halves(700'001);
  std::ranges::generate(halves, [i = 0U]() mutable { return ++i * 2654435761U >> 16; });
  sample.bytes[{"frozen", "value"}] = AsBytes(std::span(halves));
  const Checkpoint checkpoint = Save("a", sample);
  std::vector<float> out(halves.size() - 3);
  ASSERT_EQ(checkpoint.ReadFloats("frozen", "value", 3, out), absl::OkStatus());
  EXPECT_TRUE(std::ranges::equal(out, std::span(halves).subspan(3), [](float wide, uint32_t half) {
    return std::bit_cast<uint32_t>(wide) == half << 16;
  }));
  EXPECT_TRUE(
      FailsWith(checkpoint.ReadFloats("frozen", "value", 4, out), "has 700001", kOutOfRange));
  EXPECT_TRUE(FailsWith(checkpoint.Read("mask", "value", -1, {}), "at -1", kOutOfRange));
  EXPECT_TRUE(
      FailsWith(checkpoint.Read("frozen", "exp_avg", 0, {}), "no exp_avg for frozen", kNotFound));
  EXPECT_TRUE(FailsWith(checkpoint.Read("other", "value", 0, {}), "no tensor other", kNotFound));
  EXPECT_TRUE(FailsWith(checkpoint.ReadFloats("count", "value", 0, {}), "is I64"));
}

TEST_F(CheckpointTest, AReaderReadsLittleMoreThanItsRange) {
  const Checkpoint checkpoint = Save("a", Sample(1, 3 * kLargeRows));
  std::string out(4 * kMiB, '\0');
  system_.bytes_read = 0;
  ASSERT_EQ(checkpoint.Read("embed.weight", "value", 1'234'567, out), absl::OkStatus());
  EXPECT_LE(std::exchange(system_.bytes_read, 0), 6 * kMiB);
  out.resize(4096);
  for (int64_t i = 0; i < 1024; ++i) {
    ASSERT_EQ(checkpoint.Read("embed.weight", "exp_avg", 77 + 1024 * i, out), absl::OkStatus());
  }
  EXPECT_LE(std::exchange(system_.bytes_read, 0), 6 * kMiB);

  int64_t total = 0;
  for (int part = 0; part < 5; ++part) {
    ASSERT_EQ(checkpoint.Verify(part, 5), absl::OkStatus());
    EXPECT_NEAR(system_.bytes_read, checkpoint.bytes() / 5.0, kMiB);
    total += std::exchange(system_.bytes_read, 0);
  }
  EXPECT_EQ(total, checkpoint.bytes());
}

TEST_F(CheckpointTest, AnyFlippedByteIsFoundAndItsFileIsNamed) {
  Save("a", Sample(1), Tokenizer());
  for (const auto& [path, content] : system_.Tree("/root/a")) {
    for (char& byte : system_.Bytes(path)) {
      byte ^= 1;
      const absl::StatusOr<Checkpoint> opened = root_.Open("a");
      absl::Status status = opened.status();
      for (int part = 0; opened.ok() && part < 3; ++part) status.Update(opened->Verify(part, 3));
      ASSERT_TRUE(FailsWith(status, path.string(), kDataLoss));
      byte ^= 1;
    }
  }
}

TEST_F(CheckpointTest, ADamagedChunkFailsOnlyTheReadsThatTouchIt) {
  ASSERT_EQ(Sample(1, kLargeRows).Save(root_, "a", 1), absl::OkStatus());
  system_.Bytes("/root/a/shard-00000.safetensors")[10 * kMiB] ^= 1;
  const Checkpoint checkpoint = root_.Open("a").value();
  int failures = 0;
  for (int64_t offset = 0; offset < 5 * kLargeRows; offset += 1024) {
    float value = 0;
    EXPECT_EQ(checkpoint.ReadFloats("embed.weight", "exp_avg", offset, {&value, 1}),
              absl::OkStatus());
    if (offset % (1 << 15) != 0) continue;
    const absl::Status read = checkpoint.ReadFloats("embed.weight", "value", offset, {&value, 1});
    failures +=
        FailsWith(read, "shard-00000.safetensors is damaged: the checksum of embed.weight (value)",
                  kDataLoss)
            ? 1
            : 0;
  }
  EXPECT_GE(failures, 1);
  EXPECT_LE(failures, 8);
}

TEST_F(CheckpointTest, AMissingShortOrLongFileIsListedWithItsReason) {
  Save("old");
  Save("a", Sample(2), Tokenizer());
  for (const auto& [path, content] : system_.Tree("/root/a")) {
    if (content.empty()) continue;  // A folder.
    for (const size_t size : {size_t{0}, content.size() - 1, content.size() + 1}) {
      system_.Bytes(path).resize(size);
      EXPECT_TRUE(FailsWith(root_.List()->at(0).checkpoint.status(), path.string(), kDataLoss));
      system_.Bytes(path) = content;
    }
    ASSERT_EQ(system_.Remove(path), absl::OkStatus());
    EXPECT_TRUE(FailsWith(root_.Open("a").status(), path.string(), kDataLoss));
    EXPECT_EQ(Tags(root_), "a! old");
    ASSERT_EQ(WriteNewFile(path, content, system_), absl::OkStatus());
  }
  EXPECT_TRUE(FailsWith(root_.Open("b").status(), "/root/b", kNotFound));
}

TEST_F(CheckpointTest, AManifestThatBreaksTheRulesIsRefused) {
  const ModelFiles files = Tokenizer();
  const std::string_view cases[][3] = {
      {"\"tokenizer.json", "\"../../../tokenizer.json", "not a plain path"},
      {"\"tokenizer.json", "\"/tokenizer.json", "not a plain path"},
      {"\"first\": 0", "\"first\": -1", "elements from -1"},
      {"\"first\": 0", "\"first\": 0.5", "not a whole number"},
      {"\"checksums\": \"", "\"checksums\": \"0000000000000000", "number of checksums"},
      {"\"shape\": [\n", "\"shape\": [4294967296, 4294967296,", "2^47"},
      {"\"header_bytes\": ", "\"header_bytes\": 1000000", "The limit"},
      {"\"worker\": 1", "\"worker\": 0", "listed twice"},
      {"head.weight", "mask", "mask is used twice"},
      {"BF16", "F4", "unknown dtype"},
      {"\"buffer\"", "\"other\"", "kind"},
      {"\"step_state\"", "\"state\"", "step_state"}};
  for (const auto& [from, to, problem] : cases) {
    Save("a", Sample(1), files);
    EditManifest("a", from, to);
    EXPECT_TRUE(FailsWith(root_.Open("a").status(), problem, kDataLoss));
  }
}

TEST_F(CheckpointTest, ANewerFormatIsRefusedByNameAndNeverTouched) {
  Save("1", Sample(1));
  Save("2", Sample(2));
  EditManifest("1", "\"format_version\": 1", "\"format_version\": 2");
  const auto before = system_.Tree();
  for (const absl::Status& status : {root_.Open("1").status(), root_.Candidates().status(),
                                     root_.SetAside("1").status(), Sample(1).Save(root_, "1")}) {
    EXPECT_TRUE(FailsWith(status, "/root/1 is a checkpoint of format 2", kUnimplemented));
  }
  EXPECT_TRUE(root_.Retain("", 1).value().empty());
  EXPECT_EQ(root_.Sweep(), absl::OkStatus());
  EXPECT_TRUE(system_.Tree() == before);
}

TEST_F(CheckpointTest, PiecesMustCoverEverySlotExactlyOnce) {
  const CheckpointHeader header{
      .tensors = {{.name = "w", .shape = {4}, .slots = {{"value", "U8"}}}}};
  const std::pair<ShardPiece, std::string> cases[] = {
      {{"w", "value", "U8", 3, {"x", 1}}, "no rank has element 2 of w (value)"},
      {{"w", "value", "U8", 2, {"x", 1}}, "no rank has element 3"},
      {{"w", "value", "U8", 1, {"xyz", 3}}, "ranks 0 and 1 both have element 1"},
      {{"w", "value", "U8", 2, {"xyz", 3}}, "the tensor has 4"},
      {{"w", "value", "I8", 2, {"xy", 2}}, "in I8, but the slot is U8"},
      {{"w", "other", "U8", 2, {"xy", 2}}, "no such slot"}};
  const ShardPiece first{"w", "value", "U8", 0, {"ab", 2}};
  const SaveId id{"a", "1"};
  for (const auto& [second, problem] : cases) {
    const std::string records[] = {root_.WriteShard(id, 1, {&second, 1}).value(),
                                   root_.WriteShard(id, 0, {&first, 1}).value()};
    EXPECT_TRUE(FailsWith(root_.Publish(id, header, records), problem));
    EXPECT_TRUE(system_.Tree("/root").empty());
  }
  const std::string stale = root_.WriteShard({"a", "0"}, 0, {}).value();
  EXPECT_TRUE(FailsWith(root_.Publish(id, {}, {&stale, 1}), "not of this save"));
}

TEST_F(CheckpointTest, WorkersOnAnotherDiskAreNamedAndNothingIsPublished) {
  MemoryFileSystem other_disk;
  std::vector<std::string> records;
  const Sample sample(1);
  for (const auto& pieces : sample.Cut(4)) {
    const CheckpointRoot root("/root", records.size() % 2 == 0 ? system_ : other_disk);
    records.push_back(root.WriteShard({"a", "1"}, std::ssize(records), pieces).value());
  }
  EXPECT_TRUE(FailsWith(root_.CheckShardsAreVisible({"a", "1"}, records), "ranks 1, 3 ",
                        kFailedPrecondition));
  EXPECT_TRUE(FailsWith(root_.Publish({"a", "1"}, sample.header, records), "ranks 1, 3 ",
                        kFailedPrecondition));
  EXPECT_TRUE(system_.Tree("/root").empty());
}

TEST_F(CheckpointTest, BadNamesAndOtherPeoplesFoldersAreRefused) {
  for (const std::string& tag :
       std::vector<std::string>{"", "..", "a/b", "-a", "a~b", std::string(101, 'a')}) {
    EXPECT_TRUE(FailsWith(Sample(1).Save(root_, tag), "cannot name a checkpoint"));
    EXPECT_TRUE(FailsWith(root_.Open(tag).status(), "cannot name a checkpoint"));
  }
  Sample sample(1);
  sample.header.tensors[0].aliases = {"\xff"};
  EXPECT_TRUE(FailsWith(sample.Save(root_, "a"), "not UTF-8"));
  ASSERT_EQ(CreateDirectories("/root/notes", system_), absl::OkStatus());
  ASSERT_EQ(WriteNewFile("/root/notes/manifest.json", "mine", system_), absl::OkStatus());
  EXPECT_TRUE(
      FailsWith(Sample(1).Save(root_, "notes"), "is not a checkpoint", kFailedPrecondition));
  EXPECT_EQ(system_.Tree("/root").size(), 2);
}

TEST_F(CheckpointTest, TheLatestIsTheLastPublishedWhateverItsTagOrStep) {
  EXPECT_EQ(Tags(root_), "");
  Save("step-10", Sample(10));
  Save("step-20", Sample(20));
  Save("best", Sample(3));
  EXPECT_EQ(Tags(root_), "best step-20 step-10");
  Save("step-10", Sample(10));
  EXPECT_EQ(Tags(root_), "step-10 best step-20");
}

TEST_F(CheckpointTest, RetentionCountsAndDeletesOnlyGoodCheckpointsOfItsPrefix) {
  Save("step-1-mine", Sample(1));
  for (const int step : {1, 2, 3, 4}) Save("step-" + std::to_string(step), Sample(step));
  Save("later");
  system_.Bytes("/root/step-4/shard-00001.safetensors").pop_back();
  EXPECT_EQ(root_.Retain("step-", 2).value(), std::vector<std::string>{"step-1"});
  EXPECT_TRUE(FailsWith(root_.Retain("step-", 0).status(), "at least 1"));
  EXPECT_EQ(root_.Retain("step-", 1).value(), std::vector<std::string>{"step-2"});
  EXPECT_EQ(Tags(root_), "later step-4! step-3 step-1-mine");

  EXPECT_EQ(root_.SetAside("step-4").value(), "/root/step-4~damaged-1");
  Save("step-4");
  EXPECT_EQ(root_.SetAside("step-4").value(), "/root/step-4~damaged-2");
  EXPECT_EQ(root_.Sweep(), absl::OkStatus());
  EXPECT_EQ(Tags(root_), "later step-3 step-1-mine");
  EXPECT_EQ(system_.Tree("/root/step-4~damaged-1").size(), 3);
}

TEST_F(CheckpointTest, ADamagedCheckpointCanBeSavedOver) {
  Save("a");
  system_.Bytes("/root/a/manifest.json").clear();
  EXPECT_EQ(Sample(2).IsIn(Save("a", Sample(2))), absl::OkStatus());
}

}  // namespace
}  // namespace zerod

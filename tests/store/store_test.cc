// Object storage, against a real server. The soak has its outages, and tests/netns/store real
// hosts.

#include <gmock/gmock.h>

#include <cstdlib>
#include <nlohmann/json.hpp>
#include <random>

#include "storage/checkpoint/checkpoint_root.h"
#include "storage/objects/cache.h"
#include "storage/objects/object_store.h"
#include "storage/objects/s3.h"
#include "tests/client/train_fixture.h"
#include "tests/store/store_server.h"
#include "tests/support/fails_with.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;
using testing::Not;
using Words = std::vector<std::string>;

// The SDK reads its settings once, so all tests of a process share a server.
struct Surroundings {
  Surroundings() {
    for (const auto& [name, value] : StoreVariables(link.port(), dir / "cache"))
      setenv(name.c_str(), value.c_str(), 1);
    UseS3();
  }

  TempDir dir;
  StoreServer server{dir / "store"};
  FlakyLink link{server.port()};
};

class StoreTest : public testing::Test {
 protected:
  static void SetUpTestSuite() { shared = std::make_unique<Surroundings>(); }
  static void TearDownTestSuite() { shared.reset(); }
  void TearDown() override { link_.Set(FlakyLink::Mode::kUp); }

  // On a host with that name, which has a cache of its own.
  ProcessResult Zerod(Words words, const std::string& host = "a", Environment more = {}) const {
    return Start(std::move(words), host, std::move(more))->Wait();
  }
  std::unique_ptr<Process> Start(Words words, const std::string& host,
                                 Environment more = {}) const {
    words.insert(words.begin(), BuiltProgram("zerod"));
    more.emplace("ZEROD_CACHE", dir_ / "hosts" / host);
    return std::make_unique<Process>(words, more);
  }

  // The model and the data are put in the store.
  Words Job(const std::string& command, const std::string& out, int steps,
            const Words& more = {}) const {
    if (!IsDirectory(top_ / "base")) {
      EXPECT_TRUE(CopyFolder(ModelFixture::Gpt2().Write(dir_ / "base"), top_ / "base").ok());
      std::string text;
      for (int i = 0; i < 500; ++i) absl::StrAppend(&text, i * i, " ");
      EXPECT_TRUE(WriteNewFile(top_ / "data/a b+c.txt", text).ok());
    }
    Words words = {command,
                   "--model",
                   top_ / "base/",
                   "--data",
                   top_ / "data/*.txt",
                   "--out",
                   out,
                   absl::StrCat("--steps=", steps),
                   "--reproducible",
                   "--workers=2",
                   "--precision=fp32",
                   "--seq-len=16",
                   "--batch-size=4",
                   "--micro-batch-size=1",
                   "--checkpoint-every=2",
                   "--set=scheduler=null",
                   "--lr=0.01"};
    words.insert(words.end(), more.begin(), more.end());
    return words;
  }

  static std::string HashIn(const fs::path& out) {
    return nlohmann::json::parse(ReadFile(out / "summary.json").value())["weights_hash"];
  }
  std::string HashOnDisk(int steps, const Words& more = {}) const {
    const fs::path out = dir_ / absl::StrCat("plain-", steps);
    EXPECT_TRUE(Ended(Zerod(Job("train", out, steps, more)), 0));
    return HashIn(out);
  }
  static Words Names(const fs::path& dir) { return FileSystem::Real().List(dir).value(); }

  static inline std::unique_ptr<Surroundings> shared;
  FlakyLink& link_ = shared->link;
  const TempDir dir_;
  const fs::path top_ = "s3://jobs" / dir_.path().filename();
  const fs::path out_ = top_ / "run";
};

TEST_F(StoreTest, ObjectsOfManyPartsAndLongListingsGetThroughThrottling) {
  std::string bytes((40 << 20) + 3, 0);
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (size_t i = 0; i < bytes.size(); i += 101) bytes[i] = static_cast<char>(random());
  link_.Set(FlakyLink::Mode::kThrottling);
  ASSERT_TRUE(WriteNewFile(top_ / "large", bytes).ok());
  EXPECT_TRUE(ReadFile(top_ / "large").value() == bytes);
  EXPECT_GT(link_.refusals(), 1);
  link_.Set(FlakyLink::Mode::kUp);

  for (int i = 0; i < 1005; ++i)
    ASSERT_TRUE(WriteNewFile(top_ / "many" / absl::StrCat(i), "").ok());
  EXPECT_EQ(Names(top_ / "many").size(), 1005);
  EXPECT_EQ(ListObjects(top_).value().size(), 1006);

  {
    File abandoned = File::Create(top_ / "abandoned").value();
    ASSERT_TRUE(abandoned.Append(bytes).ok());
    EXPECT_FALSE(IsFile(top_ / "abandoned"));
    ASSERT_TRUE(AbortUploads(top_).ok());
    EXPECT_FALSE(abandoned.Sync().ok());
  }

  link_.Set(FlakyLink::Mode::kDown);
  const ObjectStore::Patience patience(absl::Milliseconds(200));
  EXPECT_TRUE(FailsWith(ReadFile(top_ / "large").status(), "does not answer",
                        absl::StatusCode::kUnavailable));
}

TEST_F(StoreTest, TheCacheFollowsTheStoreAndFetchesOnlyWhatHasChanged) {
  const std::string large(1 << 20, 'x');
  for (const char* name : {"same", "changed", "sub/gone"})
    ASSERT_TRUE(WriteNewFile(top_ / name, large).ok());
  ASSERT_TRUE(Download(top_).ok());
  ASSERT_TRUE(WriteNewFile(top_ / "changed", "new").ok());
  ASSERT_TRUE(RemoveAll(top_ / "sub").ok());
  const int64_t before = link_.bytes_from_store();
  ASSERT_TRUE(Download(top_).ok());
  EXPECT_LT(link_.bytes_from_store() - before, 1 << 16);
  EXPECT_EQ(ReadFile(LocalPath(top_ / "changed")).value(), "new");
  EXPECT_TRUE(ReadFile(LocalPath(top_ / "same")).value() == large);
  EXPECT_FALSE(IsFile(LocalPath(top_ / "sub/gone")));
}

TEST_F(StoreTest, ASaveCountsOnlyWithItsManifestAndIsReadByRanges) {
  const std::vector<float> values(2 << 20, 1);
  const CheckpointHeader header{
      .step_state = {.step = 1},
      .config_json = "{}",
      .tensors = {{.name = "w", .shape = {std::ssize(values)}, .slots = {{kValueSlot, "F32"}}}}};
  const std::vector<ShardPiece> pieces = {{"w", kValueSlot, "F32", 0, AsBytes(std::span(values))}};
  const CheckpointRoot root(top_);
  const std::vector<std::string> records = {root.WriteShard({"step-1", "a"}, 0, pieces).value()};
  ASSERT_TRUE(root.WriteShard({"step-1", "b"}, 0, pieces).ok());
  ASSERT_TRUE(WriteNewFile(top_ / "notes.d/mine.txt", "kept").ok());
  EXPECT_TRUE(root.List().value().empty());
  ASSERT_TRUE(root.Publish({"step-1", "a"}, header, records).ok());
  ASSERT_TRUE(root.Sweep().ok());
  EXPECT_EQ(ListObjects(top_).value().size(), 3);

  const Checkpoint checkpoint = root.Open("step-1").value();
  EXPECT_EQ(checkpoint.dir(), top_ / "step-1.a");
  std::vector<float> part(3 << 18);
  const int64_t before = link_.bytes_from_store();
  ASSERT_TRUE(checkpoint.ReadFloats("w", kValueSlot, 1 << 18, part).ok());
  EXPECT_EQ(part.back(), 1);
  EXPECT_LT(link_.bytes_from_store() - before, (3 << 20) + (1 << 16));

  ASSERT_TRUE(root.SetAside("step-1.a").ok());
  ASSERT_TRUE(root.Sweep().ok());
  EXPECT_TRUE(root.List().value().empty());
  EXPECT_TRUE(IsFile(top_ / "step-1.a/manifest.json"));
}

TEST_F(StoreTest, AnotherHostContinuesAJobPastADamagedCheckpoint) {
  ASSERT_TRUE(Ended(Zerod(Job("train", out_, 4)), 0,
                    {absl::StrCat("The model is in ", out_.native(), "/model")}));
  EXPECT_TRUE(Ended(Zerod(Job("train", out_, 4), "b"), 0, {"already finished"}));
  const std::string earlier_weights = ReadFile(out_ / "model/model.safetensors").value();
  const fs::path shard =
      CheckpointRoot(out_ / "checkpoints").Open("step-4")->dir() / "shard-00001.safetensors";
  std::string bytes = ReadFile(shard).value();
  bytes.back() ^= 1;
  ASSERT_TRUE(WriteNewFile(shard, bytes).ok());

  ASSERT_TRUE(
      Ended(Zerod(Job("train", out_, 8), "b"), 0,
            {"the checkpoint of step 4 is damaged", "Rolling back to the checkpoint of step 2"}));
  const std::string hash = HashOnDisk(8);
  EXPECT_EQ(HashIn(out_), hash);
  EXPECT_EQ(std::ranges::count(ReadFile(out_ / "metrics.jsonl").value(), '\n'), 8);
  EXPECT_TRUE(ReadFile(out_ / "model.old/model.safetensors").value() == earlier_weights);
  EXPECT_EQ(CheckpointRoot(out_ / "checkpoints").List().value().size(), 2);
  EXPECT_THAT(ReadFile(out_ / "job.json").value(), HasSubstr("\"" + top_.native() + "/base/"));
  // The first host's own records are out of date.
  EXPECT_TRUE(Ended(Zerod(Job("train", out_, 8)), 0, {"already finished"}));

  EXPECT_TRUE(Ended(Zerod({"export", out_, "--out", top_ / "exported"}, "c"), 0, {hash}));
  EXPECT_EQ(Names(top_ / "exported"), Names(out_ / "model"));
  EXPECT_TRUE(Ended(Zerod({"export", out_, "--out", top_ / "data"}, "c"), 2,
                    {"a b+c.txt is no part of this export"}));
}

TEST_F(StoreTest, WorkersWithNoFolderInCommonServeEveryCommand) {
  const Environment token = {{"ZEROD_TOKEN", "a-token-for-this-test"}};
  const auto server = Start(
      {"serve", "--state", dir_ / "db", "--listen", "127.0.0.1:0", "--http", "off"}, "head", token);
  Environment cluster = token;
  cluster["ZEROD_COORDINATOR"] = absl::StripAsciiWhitespace(server->WaitForLine("127.0.0.1"));
  const auto one = Start({"worker", "--root", top_}, "a", cluster);
  const auto other = Start({"worker", "--root", top_ / ""}, "b", cluster);
  const auto zerod = [&](const Words& words) { return Zerod(words, "laptop", cluster); };

  const Words flags = {"--lora-rank=2", "--keep-best", "--eval-fraction=0.1", "--eval-every=2",
                       "--set=tensorboard.enabled=true"};
  ASSERT_TRUE(Ended(zerod(Job("submit", out_, 6, flags)), 0));
  ASSERT_TRUE(Ended(zerod({"wait", "1"}), 0));
  EXPECT_EQ(HashIn(out_), HashOnDisk(6, flags));
  ASSERT_TRUE(Ended(zerod({"fetch", "1", "--out", dir_ / "fetched"}), 0));
  for (const char* name : {"model/model.safetensors", "adapter/adapter_model.safetensors"})
    EXPECT_TRUE(ReadFile(dir_ / "fetched" / name).value() ==
                ReadFile(dir_ / "plain-6" / name).value())
        << name;
  EXPECT_FALSE(ListObjects(out_ / "tensorboard").value().empty());
  EXPECT_TRUE(Ended(zerod({"logs", "1"}), 0, {"training from step 0"}));
  EXPECT_TRUE(
      Ended(zerod({"checkpoints", "1", "export", "step-4"}), 0, {out_ / "exports/step-4."}));
  EXPECT_TRUE(Ended(zerod({"checkpoints", "1", "delete", "step-4"}), 0));
  EXPECT_EQ(CheckpointRoot(out_ / "checkpoints").List().value().size(), 1);

  ASSERT_TRUE(
      Ended(zerod(Job("submit", top_ / "next", 8,
                      {"--lora-rank=2", "--eval-fraction=0.1", "--from-checkpoint=1:step-6"})),
            0));
  ASSERT_TRUE(Ended(zerod({"wait", "2"}), 0));
  EXPECT_EQ(HashIn(top_ / "next"), HashOnDisk(8, {"--lora-rank=2", "--eval-fraction=0.1"}));
  ASSERT_TRUE(Ended(zerod(Job("submit", top_.native() + "-other", 2)), 0));
  EXPECT_TRUE(Ended(zerod({"status", "3"}), 0, {"has no --root that holds"}));

  std::string written = zerod({"status", "1", "--json"}).output();
  const std::vector<ObjectStore::Object> objects = ListObjects(top_).value();
  for (const ObjectStore::Object& object : objects) written += ReadFile(object.path).value();
  for (const fs::path& file : fs::recursive_directory_iterator(dir_.path()))
    written += ReadFile(file).value_or("");
  EXPECT_FALSE(absl::StrContains(written, kTestSecretKey) ||
               absl::StrContains(written, kTestAccessKey));

  const size_t of_the_other = ListObjects(top_ / "next").value().size();
  ASSERT_TRUE(Ended(zerod({"delete", "1", "--files"}), 0));
  EXPECT_THAT(ListObjects(out_).value(), testing::IsEmpty());
  EXPECT_EQ(ListObjects(top_ / "next").value().size(), of_the_other);
}

TEST_F(StoreTest, WhatIsWrongIsNamedAtTheStart) {
  const ProcessResult refused =
      Zerod(Job("train", out_, 2), "a", {{"AWS_SECRET_ACCESS_KEY", "a-wrong-secret"}});
  EXPECT_TRUE(Ended(refused, 2, {"--data: ", "the store refuses the credentials"}));
  EXPECT_THAT(refused.output(), Not(HasSubstr("a-wrong-secret")));
  EXPECT_TRUE(Ended(Zerod(Job("train", "s3://absent/run", 2)), 2,
                    {"--out: ", "there is no bucket absent"}));
  EXPECT_TRUE(Ended(Zerod(Job("train", top_ / "../run", 2)), 2, {"must be s3://BUCKET/PATH"}));
  const ProcessResult with_secret = Zerod(Job("train", "s3://key:a-secret@jobs/run", 2));
  EXPECT_TRUE(Ended(with_secret, 2, {"takes no credentials"}));
  EXPECT_THAT(with_secret.output(), Not(HasSubstr("a-secret")));
  EXPECT_TRUE(Ended(Zerod(Job("train", out_, 2, {"--eval-data", top_ / "absent"})), 2,
                    {"--eval-data: there is no s3://jobs/"}));
  ASSERT_TRUE(WriteNewFile(out_ / "model/mine", "").ok());
  EXPECT_TRUE(
      Ended(Zerod(Job("train", out_, 2)), 2, {"it holds 'model', which zerod did not write"}));
}

}  // namespace
}  // namespace zerod

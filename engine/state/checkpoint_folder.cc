#include "engine/state/checkpoint_folder.h"

#include <random>
#include <utility>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "engine/check.h"
#include "engine/torch_compat/plain_ops.h"

namespace zerod {
namespace {

class FolderSink : public StateSink {
 public:
  FolderSink(const std::filesystem::path& root, std::string tag, ModelFiles model_files)
      : root_(root), id_{std::move(tag)}, model_files_(std::move(model_files)) {}

  std::string name() const override { return "the checkpoint " + id_.tag; }
  std::string location() const override { return root_.PathOf(id_); }

  void Open(Communicator& communicator, const CheckpointHeader& /*header*/) override {
    // Leftovers only take room. If the folder is unusable, the save will say so.
    if (communicator.rank() == 0) root_.Sweep().IgnoreError();
    id_.attempt =
        communicator.GatherStrings("save " + name(), std::to_string(std::random_device()()))[0];
  }
  absl::StatusOr<std::string> Write(int rank, std::span<const ShardPiece> pieces) override {
    return root_.WriteShard(id_, rank, pieces);
  }
  absl::Status Commit(const CheckpointHeader& header,
                      std::span<const std::string> records) override {
    return root_.Publish(id_, header, records, model_files_);
  }
  void Discard() override { root_.Discard(id_).IgnoreError(); }  // The next save sweeps.

 private:
  CheckpointRoot root_;
  SaveId id_;
  ModelFiles model_files_;
};

class FolderSource : public StateSource {
 public:
  explicit FolderSource(Checkpoint checkpoint) : checkpoint_(std::move(checkpoint)) {}

  std::string location() const override { return checkpoint_.dir(); }
  const CheckpointHeader& header() const override { return checkpoint_.header(); }
  absl::Status Read(const std::string& tensor, const std::string& slot, int64_t offset,
                    std::span<char> out) const override {
    return checkpoint_.Read(tensor, slot, offset, out);
  }

 private:
  Checkpoint checkpoint_;
};

// Rank 0's list, newest first.
std::vector<std::string> CandidateTags(Communicator& communicator, const CheckpointRoot& root) {
  absl::StatusOr<std::vector<CheckpointRoot::Entry>> entries = std::vector<CheckpointRoot::Entry>();
  if (communicator.rank() == 0) entries = root.Candidates();
  ThrowIfError(communicator.FirstError("list checkpoints", entries.status()));
  std::string tags;
  for (const CheckpointRoot::Entry& entry : *entries) tags += entry.tag + "/";
  return absl::StrSplit(communicator.GatherStrings("list checkpoints", tags)[0], '/',
                        absl::SkipEmpty());
}

}  // namespace

std::unique_ptr<StateSink> CheckpointSink(const std::filesystem::path& root, std::string tag,
                                          ModelFiles model_files) {
  ThrowIfError(CheckTag(tag));
  return std::make_unique<FolderSink>(root, std::move(tag), std::move(model_files));
}

// The ranks verify a share each, so nothing is overwritten until all of it is known to be good.
OpenedCheckpoint OpenCheckpoint(Communicator& communicator, const std::filesystem::path& root,
                                const std::string& tag, bool verifies) {
  const PlainOps plain;
  const CheckpointRoot folder(root);
  std::vector<std::string> damaged;
  for (const std::string& candidate :
       tag.empty() ? CandidateTags(communicator, folder) : std::vector{tag}) {
    absl::StatusOr<Checkpoint> checkpoint = folder.Open(candidate);
    const absl::Status status = communicator.FirstError(
        "load the checkpoint " + candidate,
        checkpoint.ok() && verifies ? checkpoint->Verify(communicator.rank(), communicator.size())
                                    : checkpoint.status());
    if (status.ok())
      return {std::make_unique<FolderSource>(*std::move(checkpoint)), candidate, damaged};
    if (absl::IsNotFound(status)) throw NoCheckpointError(std::string(status.message()));
    if (!absl::IsDataLoss(status)) ThrowIfError(status);
    damaged.emplace_back(status.message());
  }
  if (damaged.empty()) throw NoCheckpointError(folder.dir().string() + " has no checkpoint");
  throw DamagedCheckpointError(absl::StrJoin(damaged, "\n"));
}

}  // namespace zerod

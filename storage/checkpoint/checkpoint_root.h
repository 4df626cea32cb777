// A folder of checkpoints, ROOT/TAG/: saves, lists and deletes them. A save goes:
//
//   every rank   record = root.WriteShard(id, rank, pieces)
//   one rank     root.Publish(id, header, all the records), then perhaps root.Retain()
//                or, if a rank failed and all have returned, root.Discard(id)
//
// After a power cut at any moment, a tag is its old checkpoint or its new one, whole. In an object
// store it may be both: see layout.h.

#ifndef ZEROD_STORAGE_CHECKPOINT_CHECKPOINT_ROOT_H_
#define ZEROD_STORAGE_CHECKPOINT_CHECKPOINT_ROOT_H_

#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "core/url.h"
#include "storage/checkpoint/checkpoint.h"
#include "storage/checkpoint/header.h"
#include "storage/checkpoint/shard.h"
#include "storage/file_system.h"

namespace zerod {

// A tag has 1 to 100 letters, digits, '_', '-' and '.', and starts with neither '.' nor '-'.
absl::Status CheckTag(std::string_view tag);

// Whether Retain() counts the checkpoint, and may delete it.
bool HasAutomaticTag(const Checkpoint& checkpoint, std::string_view prefix);

// Names a save's staging folder. The same on all ranks.
struct SaveId {
  std::string tag;
  // Spelt like a tag. It keeps apart saves of one tag that could overlap: a generation, say.
  std::string attempt;
};

// Small files to copy into a checkpoint, so that it can be exported with no model folder.
struct ModelFiles {
  std::filesystem::path dir;
  std::vector<std::string> names;  // Relative to `dir`, as from ListModelFiles().
};

// Holds no state. Any number of threads and processes may read and call WriteShard() at once; the
// other calls that change the folder are for one at a time.
class CheckpointRoot {
 public:
  struct Entry {
    std::string tag;
    absl::StatusOr<Checkpoint> checkpoint;  // Or why it cannot be used.
  };

  // The first save creates `dir`.
  explicit CheckpointRoot(std::filesystem::path dir, FileSystem& system = FileSystem::Real())
      : dir_(std::move(dir)), system_(&system) {}

  const std::filesystem::path& dir() const { return dir_; }
  bool in_store() const { return IsUrl(dir_.native()); }
  // The folder that Publish() makes of the save.
  std::filesystem::path PathOf(const SaveId& id) const;

  // Writes and syncs one rank's file, with no copy of the bytes, and returns its record: about
  // 100 bytes a piece and 16 a MiB. A failure leaves nothing; a full disk is ResourceExhausted.
  absl::StatusOr<std::string> WriteShard(const SaveId& id, int rank,
                                         std::span<const ShardPiece> pieces) const;

  // FailedPrecondition, naming the ranks, unless this process sees each record's file. Publish()
  // checks it too. With shards of no pieces and then Discard(), it tests a job's folder up front.
  absl::Status CheckShardsAreVisible(const SaveId& id, std::span<const std::string> records) const;

  // Makes the save durable, and the newest checkpoint. The pieces must cover every slot of the
  // header exactly once. It replaces a checkpoint of the same tag, but neither one of a newer
  // format nor a folder that is not a checkpoint. A failure discards the save and changes nothing
  // else.
  absl::Status Publish(const SaveId& id, const CheckpointHeader& header,
                       std::span<const std::string> records,
                       const ModelFiles& model_files = {}) const;

  // Removes a save that will not be published. There need not be one.
  absl::Status Discard(const SaveId& id) const;
  // Removes what crashes left behind. A save that is under way then fails.
  absl::Status Sweep() const;

  // Newest first, in the order of publishing. Those whose manifest cannot be read come before all
  // others, since they may be the newest. Empty if there is no folder yet.
  absl::StatusOr<std::vector<Entry>> List() const;
  // Like List(), for choosing one to load: a checkpoint of a newer format fails the call.
  absl::StatusOr<std::vector<Entry>> Candidates() const;
  // NotFound if there is no such tag.
  absl::StatusOr<Checkpoint> Open(std::string_view tag) const;

  // Among the checkpoints that open and whose tags are `prefix` and their own step, deletes all but
  // the newest `keep`, which is at least 1, and those to which a path in `spared` leads. Returns
  // the deleted tags. A copy under another name is safe.
  absl::StatusOr<std::vector<std::string>> Retain(std::string_view prefix, int keep,
                                                  std::span<const std::string> spared = {}) const;
  // Renames or marks a damaged checkpoint so that it is no longer listed, and returns its path.
  absl::StatusOr<std::filesystem::path> SetAside(std::string_view tag) const;

 private:
  std::filesystem::path dir_;
  FileSystem* system_;
};

}  // namespace zerod

#endif  // ZEROD_STORAGE_CHECKPOINT_CHECKPOINT_ROOT_H_

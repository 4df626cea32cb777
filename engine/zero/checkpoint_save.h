#ifndef ZEROD_ENGINE_ZERO_CHECKPOINT_SAVE_H_
#define ZEROD_ENGINE_ZERO_CHECKPOINT_SAVE_H_

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <functional>
#include <future>
#include <map>
#include <string>
#include <vector>

#include "engine/comm/communicator.h"
#include "engine/zero/copy_room.h"
#include "storage/checkpoint/checkpoint_root.h"
#include "zerod/checkpoint.h"
#include "zerod/world.h"

namespace zerod {

class EngineCore;

struct SaveRequest {
  std::filesystem::path root;
  SaveOptions options;
  std::map<std::string, std::string> job;
  ModelFiles model_files;
  // Copy beside the next forward and backward, which change nothing that is saved.
  bool copy_behind = false;
};

// One save, from its start until it is published. Every call is collective. Only the writing of
// this rank's file runs on another thread, so the communicator stays with its own.
class CheckpointSave {
 public:
  // Copies this rank's state and starts writing it, or writes it directly if it may not be copied.
  CheckpointSave(EngineCore& core, SaveRequest request);
  // Says so if the save was never published.
  ~CheckpointSave();

  // Not collective. Readies the memory for a first save that is coming soon.
  static void Anticipate(EngineCore& core);

  int64_t step() const { return header_.step_state.step; }
  // Whether every rank has finished writing.
  bool Written();
  // Waits for the writers, and returns the checkpoint's folder. Rank 0 calls `last_check` just
  // before it publishes. Throws SaveError on every rank.
  std::filesystem::path Publish(const std::function<void()>& last_check = nullptr);

 private:
  int64_t AgreeOnAttempt();
  // On the other thread. With no `room`, it writes from the engine's own memory.
  absl::StatusOr<std::string> Write(char* room, std::promise<void> released);

  World world_;  // Keeps the communicator.
  Communicator& communicator_;
  CheckpointRoot root_;
  ModelFiles model_files_;
  SaveId id_;
  CheckpointHeader header_;
  std::vector<ShardPiece> pieces_;
  std::vector<at::Tensor> sources_;  // By piece, until they are copied or written.
  std::shared_ptr<CopyRoom> room_;
  std::future<absl::StatusOr<std::string>> record_;  // Last, so that it is joined first.
};

}  // namespace zerod

#endif  // ZEROD_ENGINE_ZERO_CHECKPOINT_SAVE_H_

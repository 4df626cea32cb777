// The sink and the source for a folder of checkpoints that every rank can reach.

#ifndef ZEROD_ENGINE_STATE_CHECKPOINT_FOLDER_H_
#define ZEROD_ENGINE_STATE_CHECKPOINT_FOLDER_H_

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "engine/state/state_io.h"

namespace zerod {

std::unique_ptr<StateSink> CheckpointSink(const std::filesystem::path& root, std::string tag,
                                          ModelFiles model_files = {});

struct OpenedCheckpoint {
  std::unique_ptr<StateSource> source;
  std::string tag;
  std::vector<std::string> damaged;  // Why each later checkpoint was passed over.
};

// Collective. With no `tag`, the latest that is not damaged. Throws NoCheckpointError or
// DamagedCheckpointError. Unless it `verifies`, damage to the shards shows only as they are read.
OpenedCheckpoint OpenCheckpoint(Communicator& communicator, const std::filesystem::path& root,
                                const std::string& tag, bool verifies = true);

}  // namespace zerod

#endif  // ZEROD_ENGINE_STATE_CHECKPOINT_FOLDER_H_

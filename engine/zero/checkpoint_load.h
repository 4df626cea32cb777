// Loads a checkpoint into an engine, whatever the stage and the ranks that saved it.

#ifndef ZEROD_ENGINE_ZERO_CHECKPOINT_LOAD_H_
#define ZEROD_ENGINE_ZERO_CHECKPOINT_LOAD_H_

#include <filesystem>

#include "zerod/checkpoint.h"

namespace zerod {

class EngineCore;

// Engine::LoadCheckpoint().
LoadResult LoadCheckpoint(EngineCore& core, const std::filesystem::path& root,
                          const LoadOptions& options);

}  // namespace zerod

#endif  // ZEROD_ENGINE_ZERO_CHECKPOINT_LOAD_H_

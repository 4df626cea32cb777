// Scopes for building a model. Each affects its own thread only, and they may be combined.

#ifndef ZEROD_CONSTRUCTION_H_
#define ZEROD_CONSTRUCTION_H_

#include "zerod/world.h"

namespace zerod {

// While it lives, each Unit is sharded as soon as its constructor ends, so a rank holds its share
// of the model and one unsharded unit. Building a unit is then collective, and rank 0's values
// count. Until an engine takes the model, a sharded parameter cannot be read or changed: initialise
// it in the unit's constructor, or afterwards through the engine.
class ShardedScope {
 public:
  explicit ShardedScope(World world);
  ShardedScope(const ShardedScope&) = delete;
  ShardedScope& operator=(const ShardedScope&) = delete;
  ~ShardedScope();

 private:
  World world_;
  const World* outer_;
};

// While it lives, filling a parameter with constants or random numbers (as torch::nn::init does)
// is skipped, so its memory is never touched. The values are unspecified until they are given, by
// EngineOptions::initializer or Engine::SetParameter. Buffers are initialised as usual.
class EmptyScope {
 public:
  EmptyScope();
  EmptyScope(const EmptyScope&) = delete;
  EmptyScope& operator=(const EmptyScope&) = delete;
  ~EmptyScope();

 private:
  bool was_active_;
};

}  // namespace zerod

#endif  // ZEROD_CONSTRUCTION_H_

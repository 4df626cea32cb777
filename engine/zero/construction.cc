#include "engine/zero/construction.h"

#include <ATen/ATen.h>

#include <utility>

#include "core/shard_layout.h"
#include "engine/check.h"
#include "engine/torch_compat/hidden_parameter.h"
#include "engine/torch_compat/plain_ops.h"
#include "engine/torch_compat/skip_init.h"
#include "zerod/construction.h"
#include "zerod/unit.h"

namespace zerod {
namespace {

thread_local const World* sharding_world = nullptr;

// What a rank keeps of a parameter until an engine lays it out. The parameter's storage owns it.
struct Stash {
  int ranks;
  at::Tensor part;  // Undefined after an EmptyScope.
};

void DeleteStash(void* stash) { delete static_cast<Stash*>(stash); }

const Stash* FindStash(const at::Tensor& parameter) {
  return static_cast<const Stash*>(StorageContext(parameter.storage(), &DeleteStash));
}

at::Tensor RootValue(const at::Tensor& parameter, const std::string& name, int root,
                     Communicator& communicator) {
  at::Tensor value = parameter.tensor_data().to(communicator.device()).contiguous().view(-1);
  communicator.Broadcast("take the initial " + name, value, root).Wait();
  return value;
}

void ShardEarly(const at::Tensor& parameter, const std::string& name, const World& world) {
  const bool empty = SkipsInit();
  const PlainOps plain;
  auto stash = std::make_unique<Stash>(Stash{world.size(), {}});
  if (!empty) stash->part = TakeShard(parameter, name, 0, world.communicator());
  PointAt(parameter, EmptyStorage(world.device(), stash.release(), &DeleteStash),
          parameter.scalar_type(), parameter.sizes(), 0);
  Hide(parameter);
  Lock(parameter.storage(), "a unit that was built in a ShardedScope");
}

}  // namespace

ShardedScope::ShardedScope(World world)
    : world_(std::move(world)), outer_(std::exchange(sharding_world, &world_)) {}

ShardedScope::~ShardedScope() { sharding_world = outer_; }

EmptyScope::EmptyScope() : was_active_(SkipsInit()) { SetSkipsInit(true); }

EmptyScope::~EmptyScope() { SetSkipsInit(was_active_); }

void internal::OnUnitConstructed(torch::nn::Module& module) {
  if (sharding_world == nullptr) return;
  for (const auto& item : module.named_parameters()) {
    if (item.value().is_floating_point() && !IsHidden(item.value())) {
      ShardEarly(item.value(), item.key(), *sharding_world);
    }
  }
}

bool AwaitsEngine(const at::Tensor& parameter) { return FindStash(parameter) != nullptr; }

at::Tensor TakeShard(const at::Tensor& value, const std::string& name, int root,
                     Communicator& communicator) {
  const at::Tensor flat = RootValue(value, name, root, communicator);
  const int64_t length = DivideUp(flat.numel(), communicator.size());
  const at::Tensor own =
      flat.slice(0, communicator.rank() * length, (communicator.rank() + 1) * length);
  at::Tensor shard = at::zeros(length, flat.options());
  shard.narrow(0, 0, own.numel()).copy_(own);
  return shard;
}

at::Tensor JoinShards(const at::Tensor& shard, int64_t numel, const std::string& name,
                      Communicator& communicator) {
  return communicator.GatherCopies("gather the initial " + name, shard)
      .view(-1)
      .narrow(0, 0, numel);
}

at::Tensor ConstructedValue(const at::Tensor& parameter, const std::string& name,
                            Communicator& communicator) {
  const Stash* stash = FindStash(parameter);
  if (stash == nullptr) return RootValue(parameter, name, 0, communicator);
  ZEROD_REQUIRE(stash->ranks == communicator.size(), name, " was sharded over ", stash->ranks,
                " ranks, but the engine has ", communicator.size());
  if (!stash->part.defined()) return at::zeros(1).expand(parameter.numel());
  return JoinShards(stash->part, parameter.numel(), name, communicator);
}

}  // namespace zerod

#include "zerod/world.h"

#include <ATen/ATen.h>

#include <utility>

#include "engine/check.h"
#include "engine/comm/communicator.h"
#include "engine/torch_compat/plain_ops.h"

namespace zerod {

World::World(std::shared_ptr<Communicator> communicator, int local_rank)
    : communicator_(std::move(communicator)), local_rank_(local_rank) {}

int World::rank() const { return communicator_->rank(); }
int World::size() const { return communicator_->size(); }
at::Device World::device() const { return communicator_->device(); }

void World::Barrier() const {
  const PlainOps plain;
  communicator_->GatherCopies("pass a barrier", at::zeros(1, at::kByte));
}

void World::Broadcast(const at::Tensor& tensor, int root) const {
  ZEROD_REQUIRE(root >= 0 && root < size(), "cannot broadcast from rank ", root, " in a world of ",
                size());
  const PlainOps plain;
  const at::Tensor dense = tensor.to(communicator_->PlaceOf(tensor)).contiguous();
  communicator_->Broadcast("broadcast", dense, root).Wait();
  if (!dense.is_same(tensor)) tensor.copy_(dense);
}

void World::AllReduce(const at::Tensor& tensor, Reduction reduction) const {
  ZEROD_REQUIRE(reduction != Reduction::kMean || tensor.is_floating_point(),
                "cannot take the mean of a tensor of ", tensor.dtype(), " in place");
  constexpr const char* kLabels[] = {"all-reduce by sum", "all-reduce by mean",
                                     "all-reduce by minimum", "all-reduce by maximum"};
  const char* label = kLabels[static_cast<int>(reduction)];
  const PlainOps plain;

  // Each rank reduces one part and shares it, so memory does not grow with the world.
  const int64_t length = (tensor.numel() + size() - 1) / size();
  const at::Tensor whole =
      at::zeros({size(), length}, tensor.options().device(communicator_->PlaceOf(tensor)));
  const at::Tensor values = whole.view(-1).narrow(0, 0, tensor.numel()).view(tensor.sizes());
  values.copy_(tensor);
  const at::Tensor received = at::empty({size() - 1, length}, whole.options());
  communicator_->AllToAll(label, whole, received).Wait();

  const auto term = [&](int peer) {
    return peer == rank() ? whole[peer] : received[peer < rank() ? peer : peer - 1];
  };
  const bool narrow = at::isReducedFloatingType(tensor.scalar_type());
  at::Tensor result = narrow ? term(0).to(at::kFloat) : term(0);
  for (int peer = 1; peer < size(); ++peer) {
    result = reduction == Reduction::kMin   ? at::minimum(result, term(peer))
             : reduction == Reduction::kMax ? at::maximum(result, term(peer))
                                            : result + term(peer);
  }
  whole[rank()].copy_(reduction == Reduction::kMean ? result / size() : result);
  communicator_->AllGather(label, whole).Wait();
  tensor.copy_(values);
}

std::vector<at::Tensor> World::AllGather(const at::Tensor& tensor) const {
  const PlainOps plain;
  return communicator_->GatherCopies("all-gather", tensor).unbind();
}

}  // namespace zerod

// Muon (Jordan et al., 2024): a matrix steps along its momentum, made nearly orthogonal.
//
// That takes the whole matrix. So the ranks go in rounds of one matrix each: its owners send their
// pieces to that rank, in bf16, and get them back orthogonalized.

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <span>
#include <utility>

#include "engine/kernels/products.h"
#include "engine/zero/gradient_reducer.h"
#include "engine/zero/moments.h"

namespace zerod {
namespace {

// beta * base + alpha * left × right, rounded once.
at::Tensor AddProduct(double beta, const at::Tensor& base, double alpha, const at::Tensor& left,
                      const at::Tensor& right) {
  if (!kernels::HasOwnProduct(left)) return at::addmm(base, left, right, beta, alpha);
  const at::Tensor sum = at::empty(base.sizes(), at::kFloat).copy_(base).mul_(beta / alpha);
  kernels::MultiplyInto(sum, left, right, /*add=*/true);
  return sum.mul_(alpha).to(base.scalar_type());
}

// Five steps of the quintic Newton-Schulz iteration, in place.
void Orthogonalize(const at::Tensor& matrix) {
  constexpr double kLinear = 3.4445;
  constexpr double kCubic = -4.7750;
  constexpr double kQuintic = 2.0315;
  const at::Tensor wide = matrix.size(0) > matrix.size(1) ? matrix.t() : matrix;
  // Row by row, since one long sum would be ordered by the number of threads.
  const at::Tensor norm =
      at::linalg_vector_norm(at::linalg_vector_norm(matrix, 2, 1, false, at::kFloat));
  at::Tensor x = wide / norm.clamp_min(1e-7).to(at::kBFloat16);
  for (int step = 0; step < 5; ++step) {
    const at::Tensor gram = kernels::Multiply(x, x.t());
    x = AddProduct(kLinear, x, 1, AddProduct(kCubic, gram, kQuintic, gram, gram), x);
  }
  wide.copy_(x);
}

// As in DeepSpeed, a convolution's filters are one matrix, and experts one each.
at::Tensor AsMatrices(const at::Tensor& flat, at::IntArrayRef shape) {
  if (shape.size() == 4) return flat.view({1, shape[0], -1});
  return flat.view({-1, shape[shape.size() - 2], shape.back()});
}

// Updates the momentum, and returns the owned blocks of what is to be orthogonalized.
at::Tensor TakeMomentum(const ParameterUpdate& update, const FlatArray& sum, at::Device device) {
  const double momentum = update.config.momentum;
  const bool nesterov = update.config.nesterov && momentum > 0;
  // From weights of zero, this rule leaves the direction.
  const kernels::UpdateRule rule{
      .kind = update.rule.kind,
      .gradient_factor = update.rule.gradient_factor,
      .step_size = static_cast<float>(nesterov ? momentum - 1 : -1),
      .first_keep = static_cast<float>(momentum),
      .first_take = static_cast<float>(1 - momentum),
      .nesterov_momentum = static_cast<float>(nesterov ? momentum / (1 - momentum) : 0)};
  const Range blocks = OwnedBlocks(*update.parameter);
  const at::Tensor direction =
      at::empty(blocks.size(), at::device(sum.device()).dtype(at::kBFloat16));
  Sweep sweep;
  update.moments->AddPass(sweep, blocks, rule.kind, sum, Intent::kRead, Intent::kRead,
                          [&](Range part, kernels::UpdateTensors tensors) {
                            tensors.master = at::zeros_like(tensors.master);
                            tensors.weights = Slice(direction, blocks, part);
                            kernels::Update(rule, tensors);
                          });
  sweep.Run();
  return direction.to(device);
}

// Rank r takes round[r].
void RunRound(Resources& resources, const GradientReducer& gradients,
              std::span<ParameterUpdate* const> round) {
  Communicator& communicator = resources.communicator;
  const int rank = communicator.rank();
  std::vector<at::Tensor> pieces;
  std::vector<Message> as_owner;
  for (int peer = 0; peer < std::ssize(round); ++peer) {
    const Bucket& bucket = *round[peer]->parameter->bucket;
    pieces.push_back(TakeMomentum(*round[peer], gradients.sum(bucket), communicator.device()));
    if (peer != rank && pieces.back().numel() > 0) as_owner.push_back({peer, pieces.back()});
  }

  const Parameter* own = rank < std::ssize(round) ? round[rank]->parameter : nullptr;
  const Range blocks = own != nullptr ? own->range.Padded() : Range();
  const at::Tensor whole = pieces[0].new_empty(blocks.size());
  at::Tensor own_part;
  std::vector<Message> as_worker;
  for (int owner = 0; own != nullptr && owner < communicator.size(); ++owner) {
    const Range part = blocks.Within(own->bucket->OwnedBy(owner));
    if (part.empty()) continue;
    if (owner == rank) {
      own_part = Slice(whole, blocks, part).copy_(pieces[rank]);
    } else {
      as_worker.push_back({owner, Slice(whole, blocks, part)});
    }
  }

  const std::string names = round[0]->parameter->name + " and what follows it";
  // At stage 0 every rank owns it all.
  if (resources.zero.stage > 0)
    communicator.Exchange("gather the momentum of " + names, as_owner, as_worker).Wait();
  if (own != nullptr) {
    for (const at::Tensor& matrix :
         AsMatrices(Slice(whole, blocks, own->range), own->shape).unbind())
      Orthogonalize(matrix);
  }
  if (own_part.defined()) pieces[rank] = own_part;
  communicator.Exchange("return the direction of " + names, as_worker, as_owner).Wait();
  for (size_t i = 0; i < round.size(); ++i) {
    const Bucket& bucket = *round[i]->parameter->bucket;
    Slice(gradients.sum(bucket), bucket.owned(), OwnedBlocks(*round[i]->parameter))
        .CopyFrom(pieces[i]);
  }
}

}  // namespace

void OrthogonalizeForMuon(Resources& resources, const GradientReducer& gradients,
                          const std::vector<ParameterUpdate*>& updates) {
  // A round lasts as long as its largest matrix.
  std::vector<ParameterUpdate*> order = updates;
  std::erase_if(order,
                [](const ParameterUpdate* update) { return update->parameter->range.empty(); });
  std::ranges::stable_sort(order, std::greater(), [](const ParameterUpdate* update) {
    return update->parameter->range.size();
  });
  const size_t ranks = resources.communicator.size();
  for (size_t first = 0; first < order.size(); first += ranks) {
    RunRound(resources, gradients,
             std::span(order).subspan(first, std::min(ranks, order.size() - first)));
  }
  for (ParameterUpdate* update : order) {
    const std::vector<int64_t>& shape = update->parameter->shape;
    const double tallness =
        static_cast<double>(shape[shape.size() - 2]) / static_cast<double>(shape.back());
    update->rule = {
        .kind = kernels::UpdateRule::Kind::kPlainSgd,
        .weight_keep = update->rule.weight_keep,
        .step_size = static_cast<float>(update->config.lr * std::sqrt(std::max(1.0, tallness)))};
  }
}

}  // namespace zerod

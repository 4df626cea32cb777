// The kernels that the engine and the output layer call.

#include <ATen/ATen.h>

#include <cmath>
#include <optional>
#include <utility>
#include <vector>

#include "engine/kernels/kernels.h"
#include "engine/kernels/layer_kernels.h"
#include "engine/kernels/nf4.h"
#include "worker/selftest/check.h"

namespace zerod::selftest {
namespace {

using kernels::UpdateRule;
using Kind = UpdateRule::Kind;

// On a GPU, more than it does at once.
int64_t FlatLength(at::Device device) { return (device.is_cpu() ? 1001 : 20001) * kBlock; }

at::Tensor Words(int64_t count, at::Device device) {
  return at::zeros(count, at::device(device).dtype(at::kLong));
}

at::Tensor Copy(const at::Tensor& tensor, at::Device device) { return tensor.clone().to(device); }

void CheckAddInOrder(at::Device device, Findings& findings) {
  const int64_t length = FlatLength(device);
  for (const at::ScalarType type : kTypes) {
    findings.SetCase(TypeName(type));
    const at::Tensor terms = (at::randn({3, length}) * 100).to(type);
    const at::Tensor sources = Copy(terms, device);
    const at::Tensor sum = at::full(length, NAN, at::device(device).dtype(at::kFloat));
    const at::Tensor fault = Words(1, device);
    const at::Tensor expected = at::zeros(length);
    for (const bool overwrite : {true, false}) {
      kernels::AddInOrder(sum, sources.unbind(), overwrite, fault);
      for (const at::Tensor& term : terms.unbind()) expected.add_(term.to(at::kFloat));
      findings.Equal("the sum", sum, expected);
    }
    findings.Require(!kernels::ReadFault(fault.item<int64_t>()),
                     "it finds a NaN that is not there");

    sources[2][70001].fill_(INFINITY);
    sources[0][length - 1].fill_(NAN);
    kernels::AddInOrder(sum, sources.unbind(), /*overwrite=*/true, fault);
    const std::optional<kernels::NonFinite> found = kernels::ReadFault(fault.item<int64_t>());
    findings.Require(found && found->source == 2 && found->index == 70001,
                     "it misses the first value that is not finite");
  }
}

void CheckAddSquares(at::Device device, Findings& findings) {
  const auto sum = [](const std::vector<at::Tensor>& parts) {
    const at::Tensor squares = Words(kernels::kSquareWords, parts[0].device());
    for (const at::Tensor& part : parts) kernels::AddSquares(part, squares);
    return kernels::ReadSquares(squares.cpu());
  };
  // Squares of these would overflow and underflow in fp32.
  const int64_t length = FlatLength(device);
  const at::Tensor values =
      at::randn(length) * at::pow(10, at::randint(-30, 30, {length}, at::kFloat));
  const at::Tensor there = Copy(values, device);
  const ExactSum whole = sum({there});
  const auto expected = values.to(at::kDouble).square().sum().item<double>();
  findings.Require(std::abs(whole.Value() / expected - 1) < 1e-12,
                   c10::str("the sum is ", whole.Value(), ", and not ", expected));
  findings.Require(sum(there.split(377 * kBlock)) == whole, "parts do not add up to the whole");
  findings.Require(sum({values}) == whole, "the sum does not have the CPU's bits");
  there[length - 1].fill_(INFINITY);
  findings.Require(!sum({there}).finite(), "it misses a value that is not finite");
}

// The rows of `state` are the gradient, the weight, and the two moments.
at::Tensor PlainUpdate(const UpdateRule& rule, const at::Tensor& state) {
  const at::Tensor old = state.to(at::kDouble);
  const at::Tensor gradient = rule.gradient_factor * old[0] + rule.coupled_decay * old[1];
  const at::Tensor first = rule.first_keep * old[2] + rule.first_take * gradient;
  const at::Tensor second = rule.second_keep * old[3] + rule.second_take * gradient.square();
  const at::Tensor deviation = second.sqrt() * rule.inverse_root_correction + rule.eps;
  const auto step = [&](const at::Tensor& along, const at::Tensor& m, const at::Tensor& v) {
    return at::stack({old[0], rule.weight_keep * old[1] - rule.step_size * along, m, v});
  };
  switch (rule.kind) {
    case Kind::kAdam:
      return step(first / deviation, first, second);
    case Kind::kMomentum:
      return step(gradient + rule.nesterov_momentum * first, first, old[3]);
    case Kind::kLion:
      return step((rule.blend_keep * old[2] + rule.blend_take * gradient).sign(), first, old[3]);
    case Kind::kAdagrad:
      return step(gradient / deviation, old[2], second);
    case Kind::kPlainSgd:
      break;
  }
  return step(gradient, old[2], old[3]);
}

void CheckUpdate(Kind kind, at::Device device, Findings& findings) {
  const UpdateRule rule{.kind = kind,
                        .gradient_factor = 0.25f,
                        .coupled_decay = 0.125f,
                        .weight_keep = 0.99f,
                        .step_size = 0.3f,
                        .first_keep = 0.9f,
                        .first_take = 0.1f,
                        .second_keep = 0.95f,
                        .second_take = 0.05f,
                        .inverse_root_correction = 1.7f,
                        .eps = 0.3f,
                        .nesterov_momentum = 0.9f,
                        .blend_keep = 0.75f,
                        .blend_take = 0.25f};
  const auto update = [&](const at::Tensor& state, const at::Tensor& weights) {
    kernels::Update(rule, {state[0], state[1], UpdateRule::HasFirst(kind) ? state[2] : at::Tensor(),
                           UpdateRule::HasSecond(kind) ? state[3] : at::Tensor(), weights});
    return state;
  };
  // With so few digits, Lion's blend is exact, and has one sign in any precision.
  const at::Tensor start = at::randn({4, FlatLength(device)}).mul_(1024).round_().div_(1024);
  start[3].abs_();
  const at::Tensor on_cpu = update(start.clone(), {});
  findings.Near("the state", on_cpu, PlainUpdate(rule, start), 1e-6);
  for (const at::ScalarType type : kTypes) {
    findings.SetCase(TypeName(type));
    const at::Tensor weights = at::full(start.size(1), NAN, at::device(device).dtype(type));
    // Offload relies on the same bits from either device.
    findings.Equal("the state", update(Copy(start, device), weights).cpu(), on_cpu);
    findings.Equal("the rounded weights", weights.cpu(), on_cpu[1].to(type));
  }
}

void CheckPackedUpdate(at::Device device, Findings& findings) {
  const UpdateRule rule{
      .step_size = 0.3f, .first_keep = 0.9f, .second_keep = 0.95f, .eps = 0.3f, .salt = 7};
  const int64_t length = FlatLength(device);
  const at::Tensor start = at::randn({4, length});
  const kernels::PackedMoments packed{at::empty(length, at::kShort),
                                      at::empty(length / kBlock, at::kInt)};
  kernels::PackMoments(start[2], start[3].abs(), packed);
  const auto [first, second] = kernels::UnpackMoments(packed);
  const at::Tensor expected = PlainUpdate(rule, at::stack({start[0], start[1], first, second}));
  const auto update = [&](at::Device place) {
    const at::Tensor state = Copy(start, place);
    const kernels::PackedMoments own{Copy(packed.codes, place), Copy(packed.tops, place)};
    kernels::Update(rule, {.gradient = state[0], .master = state[1], .packed = own});
    const auto [new_first, new_second] = kernels::UnpackMoments({own.codes.cpu(), own.tops.cpu()});
    return at::stack({state[1].cpu(), new_first, new_second});
  };
  const at::Tensor on_cpu = update(at::kCPU);
  findings.Near("the weights", on_cpu[0], expected[1], 1e-6);
  findings.Near("the moments", on_cpu.slice(0, 1), expected.slice(0, 2), 0.125);
  findings.Equal("the state", update(device), on_cpu);
}

void CheckNf4(at::Device device, Findings& findings) {
  const at::Tensor values = at::randn({FlatLength(device) / kernels::kNf4Run, kernels::kNf4Run});
  const at::Tensor maxima = values.abs().amax(1, /*keepdim=*/true);
  const at::Tensor levels = at::tensor(at::ArrayRef<float>(kernels::Nf4Levels().values));
  const at::Tensor nearest = at::bucketize(values * maxima.reciprocal(),
                                           (levels.slice(0, 1) + levels.slice(0, 0, -1)) / 2);
  const at::Tensor packed = at::empty(Nf4Bytes(values.numel()), at::kByte);
  kernels::RoundToNf4(values, packed);
  for (const at::ScalarType type : kTypes) {
    findings.SetCase(TypeName(type));
    const at::Tensor wide = at::full(values.sizes(), NAN, at::device(device).dtype(type));
    kernels::WidenNf4(packed.to(device), wide);
    findings.Equal("the weights", wide.cpu(), (levels.take(nearest) * maxima).to(type));
  }
}

void CheckCrossEntropy(at::Device device, Findings& findings) {
  constexpr int64_t kRows = 7;
  for (const at::ScalarType type : kTypes) {
    for (const auto& [classes, stride] : {std::pair(1, 1), {257, 257}, {50257, 50264}}) {
      findings.SetCase(c10::str(TypeName(type), ", ", classes, " classes"));
      const at::Tensor room = (at::randn({kRows, stride}) * 10).to(type);
      const at::Tensor targets = at::randint(classes, {kRows}, at::kLong);
      targets[0].fill_(classes - 1);
      const at::Tensor exact = room.narrow(1, 0, classes).to(at::kDouble);
      const at::Tensor losses = at::cross_entropy_loss(exact, targets, {}, at::Reduction::None);
      const at::Tensor gradient = 3 * (exact.softmax(1) - at::one_hot(targets, classes));

      const at::Tensor logits = Copy(room, device).narrow(1, 0, classes);
      for (const at::Tensor& scale : {at::Tensor(), at::full({}, 3, at::kFloat).to(device)}) {
        findings.Near("the losses", kernels::CrossEntropy(logits, targets.to(device), scale),
                      losses, Roundings(1, at::kFloat));
      }
      findings.Near("the gradient", logits, gradient, Roundings(1, type));
    }
  }
}

void CheckRoundToFp8(at::Device device, Findings& findings) {
  for (const at::ScalarType type : kTypes) {
    for (const auto& [fp8, largest] :
         {std::pair(at::kFloat8_e4m3fn, 448), {at::kFloat8_e5m2, 57344}}) {
      // Either maximum gives a scale that is a power of two. The past one makes values saturate.
      for (const float past : {0.0f, 1.75f}) {
        findings.SetCase(c10::str(TypeName(type), " to ", fp8, ", past maximum ", past));
        const at::Tensor matrix = (at::randn({131, 1002}) * 3).clamp_(-7, 7).to(type);
        const double scale = largest / (past == 0 ? 7.0 : past);
        const at::Tensor expected =
            (matrix.to(at::kFloat) * scale).clamp_(-largest, largest).to(fp8).to(at::kFloat);
        const kernels::RoundedToFp8 rounded =
            kernels::RoundToFp8(matrix.to(device), past, fp8, {.transposed = true},
                                kernels::NewFp8Findings(1, device)[0]);
        findings.Equal("the values", rounded.values, expected);
        findings.Equal("the maximum", rounded.maximum, at::scalar_tensor(7));
        findings.Equal("the inverse scale", rounded.inverse_scale, at::scalar_tensor(1 / scale));
        if (device.is_cpu() && !rounded.transposed.defined()) continue;
        const int64_t padding = kernels::kFp8Alignment - matrix.size(0) % kernels::kFp8Alignment;
        findings.Equal("the transposed values", rounded.transposed,
                       at::constant_pad_nd(expected.t(), {0, padding}));
      }
    }
  }
}

// Small whole numbers, whose sums are exact.
void CheckAddRows(at::Device device, Findings& findings) {
  constexpr int64_t kSkipped = 2;
  for (const at::ScalarType type : kTypes) {
    for (const int64_t width : {6, 768, 1002}) {
      findings.SetCase(c10::str(TypeName(type), ", width ", width));
      const at::Tensor start = at::randint(-3, 4, {50, width}, at::kDouble);
      const at::Tensor terms = at::randint(-3, 4, {300, width}, at::kDouble);
      const at::Tensor rows = at::randint(40, {300}, at::kLong);
      const at::Tensor table = start.to(device, type);
      kernels::AddRows(table, terms.to(device, type),
                       {rows.const_data_ptr<int64_t>(), static_cast<size_t>(rows.numel())},
                       kSkipped);
      const at::Tensor expected = start.index_add(0, rows, terms);
      expected[kSkipped].copy_(start[kSkipped]);
      findings.Equal("the table", table, expected);
    }
  }
}

}  // namespace

std::vector<Check> KernelChecks(at::Device device) {
  const auto with = [device](auto check, auto... arguments) {
    return [=](Findings& findings) { check(arguments..., device, findings); };
  };
  return {{"AddInOrder", with(CheckAddInOrder)},
          {"AddSquares", with(CheckAddSquares)},
          {"Update, as Adam", with(CheckUpdate, Kind::kAdam)},
          {"Update, as SGD", with(CheckUpdate, Kind::kPlainSgd)},
          {"Update, as SGD with momentum", with(CheckUpdate, Kind::kMomentum)},
          {"Update, as Lion", with(CheckUpdate, Kind::kLion)},
          {"Update, as Adagrad", with(CheckUpdate, Kind::kAdagrad)},
          {"Update, in 8 bits", with(CheckPackedUpdate)},
          {"WidenNf4", with(CheckNf4)},
          {"CrossEntropy", with(CheckCrossEntropy)},
          {"RoundToFp8", with(CheckRoundToFp8)},
          {"AddRows", with(CheckAddRows)}};
}

}  // namespace zerod::selftest

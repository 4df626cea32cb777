// Linear layers that are too large to gather at once.

#ifndef ZEROD_TILED_LINEAR_H_
#define ZEROD_TILED_LINEAR_H_

#include <ATen/core/Tensor.h>
#include <torch/nn/module.h>
#include <torch/nn/options/linear.h>

#include <functional>
#include <memory>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "zerod/linear.h"
#include "zerod/unit.h"

namespace zerod {

struct TileSplits {
  int64_t in = 1;
  int64_t out = 1;
};

namespace internal {

// How a layer is cut. Tiles differ in size by at most one.
class Tiling {
 public:
  // `weight` and `bias` are those of a layer to copy, or undefined.
  Tiling(const torch::nn::LinearOptions& options, TileSplits splits, at::Tensor weight,
         at::Tensor bias);

  TileSplits splits() const { return splits_; }
  torch::nn::LinearOptions TileOptions(int64_t out, int64_t in) const;
  // Gives a tile its part of the copied layer, or values drawn as for the whole layer.
  void InitializeTile(int64_t out, int64_t in, const at::Tensor& weight,
                      const at::Tensor& bias) const;
  void ForgetSource();

  // Sums `tile(out, in, part of input)` over `in`, and joins the sums.
  at::Tensor Apply(
      const at::Tensor& input,
      const std::function<at::Tensor(int64_t, int64_t, const at::Tensor&)>& tile) const;
  static at::Tensor JoinBiases(const std::vector<at::Tensor>& biases);

 private:
  torch::nn::LinearOptions options_;
  TileSplits splits_;
  at::Tensor weight_;
  at::Tensor bias_;
};

template <typename Tile>
class Tiles : public torch::nn::Module {
  // Initialises in the constructor, before a ShardedScope shards the tile.
  struct InitializedTile : Tile {
    InitializedTile(const Tiling& tiling, int64_t out, int64_t in)
        : Tile(tiling.TileOptions(out, in)) {
      tiling.InitializeTile(out, in, this->weight, this->bias);
    }
  };

 public:
  Tiles(const torch::nn::LinearOptions& options, TileSplits splits)
      : Tiles(Tiling(options, splits, {}, {})) {}

  // Copies `layer`: anything with a `weight` of shape [out, in] and a `bias`, perhaps undefined.
  template <typename Layer>
    requires requires(const Layer& layer) { layer.weight.size(0); }
  Tiles(const Layer& layer, TileSplits splits)
      : Tiles(Tiling(torch::nn::LinearOptions(layer.weight.size(1), layer.weight.size(0))
                         .bias(layer.bias.defined()),
                     splits, layer.weight, layer.bias)) {}

  // Its parameters are named "tile_OUT_IN.weight" and "tile_OUT_IN.bias".
  auto& tile(int64_t out, int64_t in) const { return *tiles_.at(out).at(in); }

 protected:
  const Tiling& tiling() const { return tiling_; }

 private:
  explicit Tiles(Tiling tiling) : tiling_(std::move(tiling)), tiles_(tiling_.splits().out) {
    for (int64_t out = 0; out < tiling_.splits().out; ++out) {
      for (int64_t in = 0; in < tiling_.splits().in; ++in) {
        tiles_[out].push_back(
            register_module("tile_" + std::to_string(out) + "_" + std::to_string(in),
                            MakeUnit<InitializedTile>(tiling_, out, in)));
      }
    }
    tiling_.ForgetSource();
  }

  Tiling tiling_;
  std::vector<std::vector<std::shared_ptr<Unit<InitializedTile>>>> tiles_;
};

}  // namespace internal

// A linear layer cut into in × out tiles, each a unit, so that it is never gathered at once. Only
// the last input tile of each output tile has a bias. `Tile` is built from
// torch::nn::LinearOptions, and has a `weight` and a `bias`.
//
//   zerod::TiledLinearImpl<> fresh(torch::nn::LinearOptions(4096, 65536), {.in = 1, .out = 8});
//   zerod::TiledLinearImpl<> copy(*layer, {.in = 2, .out = 2});
template <typename Tile = LinearImpl>
class TiledLinearImpl : public internal::Tiles<Tile> {
 public:
  using internal::Tiles<Tile>::Tiles;

  at::Tensor forward(const at::Tensor& input) {
    return this->tiling().Apply(input, [this](int64_t out, int64_t in, const at::Tensor& part) {
      return this->tile(out, in).forward(part);
    });
  }
};

// The same for a `Tile` whose forward() returns its output and its bias, not added. So does this.
template <typename Tile>
class TiledLinearReturnBiasImpl : public internal::Tiles<Tile> {
 public:
  using internal::Tiles<Tile>::Tiles;

  std::tuple<at::Tensor, at::Tensor> forward(const at::Tensor& input) {
    std::vector<at::Tensor> biases;
    at::Tensor output =
        this->tiling().Apply(input, [&](int64_t out, int64_t in, const at::Tensor& part) {
          auto [product, bias] = this->tile(out, in).forward(part);
          if (bias.defined()) biases.push_back(bias);
          return product;
        });
    return {output, internal::Tiling::JoinBiases(biases)};
  }
};

}  // namespace zerod

#endif  // ZEROD_TILED_LINEAR_H_

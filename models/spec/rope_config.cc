// Scaling the rotary embedding slows some of its frequencies down by a factor, so that a model
// reads more positions than it was first trained on. The kinds differ in which.

#include "models/spec/rope_config.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <string>

namespace zerod {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

// From a frequency that is kept (0) to one that is slowed in full (1).
double Blend(double slowed, double factor) {
  return std::lerp(1.0, 1 / factor, std::clamp(slowed, 0.0, 1.0));
}

double OriginalPositions(ModelConfigReader& in, const std::string& section, const ModelSpec& spec) {
  const std::string key = "original_max_position_embeddings";
  return static_cast<double>(
      in.Size(key, in.Size(section + key, spec.max_positions, kMaxPositions), kMaxPositions));
}

void Extend(ModelSpec& spec, double positions) {
  spec.max_positions = std::max(spec.max_positions,
                                static_cast<int64_t>(std::min<double>(positions, kMaxPositions)));
}

void ScaleLinearly(ModelConfigReader& in, const std::string& section, ModelSpec& spec) {
  const double factor = in.Positive(section + "factor");
  std::ranges::fill(spec.rope_scales, 1 / factor);
  Extend(spec, factor * OriginalPositions(in, section, spec));
}

// The blend is linear in the number of turns that a pair makes over the original positions.
void ScaleAsLlama3(ModelConfigReader& in, const std::string& section, ModelSpec& spec) {
  const double factor = in.Positive(section + "factor");
  const double few = in.Positive(section + "low_freq_factor");
  const double many = in.Positive(section + "high_freq_factor");
  if (many < few) in.Fail(section + "high_freq_factor", "must not be below low_freq_factor");
  const double positions = OriginalPositions(in, section, spec);
  const auto pairs = static_cast<double>(spec.rope_scales.size());
  for (size_t i = 0; i < spec.rope_scales.size(); ++i) {
    const double turns =
        positions / kTurn / std::pow(spec.rope_theta, static_cast<double>(i) / pairs);
    spec.rope_scales[i] = turns >= many ? 1 : Blend((many - turns) / (many - few), factor);
  }
}

double YarnGain(ModelConfigReader& in, const std::string& section, double factor) {
  const auto gain = [&](double weight) {
    return 1 + 0.1 * weight * std::log(std::max(factor, 1.0));
  };
  const double above = in.Number(section + "mscale", 0);
  const double below = in.Number(section + "mscale_all_dim", 0);
  return in.Positive(section + "attention_factor",
                     above > 0 && below > 0 ? gain(above) / gain(below) : gain(1));
}

// YaRN (arXiv:2309.00071), as transformers has it: the blend is linear in the pair's index.
void ScaleAsYarn(ModelConfigReader& in, const std::string& section, ModelSpec& spec) {
  const double positions = OriginalPositions(in, section, spec);
  const double factor =
      in.Positive(section + "factor", static_cast<double>(spec.max_positions) / positions);
  const auto width = static_cast<double>(spec.head_dim);
  const auto pair_that_turns = [&](double turns) {
    return width / 2 * std::log(positions / kTurn / turns) / std::log(spec.rope_theta);
  };
  double first = pair_that_turns(in.Positive(section + "beta_fast", 32));
  double last = pair_that_turns(in.Positive(section + "beta_slow", 1));
  if (in.Flag(section + "truncate", true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, width - 1);
  const double span = last == first ? 1e-3 : last - first;
  for (size_t i = 0; i < spec.rope_scales.size(); ++i) {
    spec.rope_scales[i] = Blend((static_cast<double>(i) - first) / span, factor);
  }
  spec.rope_gain = YarnGain(in, section, factor);
  Extend(spec, factor * positions);
}

// transformers 4 writes rope_theta and rope_scaling, and 5 writes both into rope_parameters.
std::string SectionOf(const ModelConfigReader& in) {
  return in.HasSection("rope_scaling") ? "rope_scaling." : "rope_parameters.";
}

void ReadSection(ModelConfigReader& in, const std::string& section, double usual_theta,
                 ModelSpec& spec) {
  for (const std::string& prefix : {section, std::string()}) {
    if (const std::string key = prefix + "partial_rotary_factor"; in.Number(key, 1) != 1) {
      in.Lack(key, "zerod rotates the whole of a head");
    }
  }
  for (const char* layers : {"full_attention", "sliding_attention"}) {
    if (in.HasSection(section + layers)) {
      in.Lack(section + layers, "all layers have one rotary embedding");
    }
  }
  spec.rope_theta = in.Positive(section + "rope_theta", in.Positive("rope_theta", usual_theta));
  spec.rope_scales.assign(spec.head_dim / 2, 1);

  const std::string key = section + (in.Find(section + "rope_type") ? "rope_type" : "type");
  const JsonLeaf* type = in.Find(key);
  // Dynamic scaling begins beyond max_position_embeddings, which no row exceeds.
  if (type == nullptr || type->string == "default" || type->string == "dynamic") return;
  if (type->string == "linear") {
    ScaleLinearly(in, section, spec);
  } else if (type->string == "llama3") {
    ScaleAsLlama3(in, section, spec);
  } else if (type->string == "yarn") {
    ScaleAsYarn(in, section, spec);
  } else {
    in.Lack(key, "zerod has linear, dynamic, llama3 and yarn");
  }
  const auto is_finite = [](double scale) { return std::isfinite(scale); };
  if (!std::ranges::all_of(spec.rope_scales, is_finite) || !is_finite(spec.rope_gain)) {
    in.Fail(key, "gives no finite scale with this rope_theta and these factors");
  }
}

}  // namespace

void ReadRope(ModelConfigReader& in, ModelSpec& spec) { ReadSection(in, SectionOf(in), 1e4, spec); }

void ReadTwoRopes(ModelConfigReader& in, ModelSpec& spec) {
  const std::string section = SectionOf(in);
  const std::string full = section + "full_attention";
  ReadSection(in, in.HasSection(full) ? full + "." : section, 1e6, spec);
  const std::string sliding = section + "sliding_attention.";
  spec.window_rope_theta =
      in.Positive(sliding + "rope_theta", in.Positive("rope_local_base_freq", 1e4));
  const JsonLeaf* type = in.Find(sliding + "rope_type");
  if (type != nullptr && type->string != "default") {
    in.Lack(sliding + "rope_type", "zerod scales only the layers that have no window");
  }
}

}  // namespace zerod

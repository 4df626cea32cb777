// zerod param.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/commands/commands.h"
#include "client/commands/remote.h"
#include "core/status_macros.h"
#include "host/flags/flag_types.h"
#include "nlohmann/json.hpp"
#include "storage/files.h"
#include "storage/safetensors.h"

namespace zerod {
namespace {

constexpr size_t kShownValues = 6;

struct ParamOptions : RemoteOptions {
  std::string name;
  std::string out;
};

// Of the finite values, by Welford's method.
struct Statistics {
  void Add(double value) {
    if (!std::isfinite(value)) {
      ++not_finite;
      return;
    }
    const double from_old_mean = value - mean;
    mean += from_old_mean / static_cast<double>(++count);
    spread += from_old_mean * (value - mean);
    least = std::min(least, value);
    greatest = std::max(greatest, value);
  }
  double deviation() const { return std::sqrt(spread / static_cast<double>(count)); }
  double norm() const { return std::sqrt(spread + static_cast<double>(count) * mean * mean); }

  int64_t count = 0;
  int64_t not_finite = 0;
  double mean = 0;
  double spread = 0;  // The sum of the squared distances from the mean.
  double least = HUGE_VAL;
  double greatest = -HUGE_VAL;
};

// Takes a tensor as it arrives, and holds all of it only if it is to be printed.
class Receiver {
 public:
  Receiver(const ParamOptions& options, File* file) : options_(options), file_(file) {}

  absl::Status Take(const v1::TensorInfo& info, std::string_view bytes) {
    if (!tensor_) ZEROD_RETURN_IF_ERROR(Begin(info));
    const auto element = static_cast<size_t>(ElementBytes(tensor_->dtype));
    rest_ += bytes;
    std::vector<float> values(rest_.size() / element);
    DecodeFloats(tensor_->dtype, rest_.data(), values);
    rest_.erase(0, values.size() * element);
    for (const float value : values) {
      statistics_.Add(value);
      if (PrintsAll() || values_.size() < kShownValues) values_.push_back(value);
    }
    return file_ != nullptr ? file_->Append(bytes) : absl::OkStatus();
  }

  Json ToJson() const {
    Json json;
    json["name"] = tensor_->name;
    json["step"] = step_;
    json["dtype"] = tensor_->dtype;
    json["shape"] = tensor_->shape;
    json["min"] = statistics_.least;
    json["max"] = statistics_.greatest;
    json["mean"] = statistics_.mean;
    json["std"] = statistics_.deviation();
    json["norm"] = statistics_.norm();
    json["not_finite"] = statistics_.not_finite;
    if (PrintsAll()) json["values"] = values_;
    return json;
  }

  Page ToPage() const {
    Page facts;
    const auto add = [&facts](const char* label, const std::string& text) {
      facts.push_back({{label, Style::kDim}, {text}});
    };
    add("tensor", absl::StrCat(tensor_->name, ", after step ", step_));
    add("shape", absl::StrCat("[", absl::StrJoin(tensor_->shape, ", "), "] ", tensor_->dtype));
    add("values", absl::StrCat(absl::StrJoin(values_, " "),
                               tensor_->numel() > std::ssize(values_) ? " ..." : ""));
    add("range", absl::StrCat(statistics_.least, " to ", statistics_.greatest));
    add("mean", absl::StrCat(statistics_.mean));
    add("std", absl::StrCat(statistics_.deviation()));
    add("norm", absl::StrCat(statistics_.norm()));
    if (statistics_.not_finite > 0) add("not finite", absl::StrCat(statistics_.not_finite));
    if (file_ != nullptr) add("saved in", options_.out);
    return Tabulate(facts, "ll");
  }

 private:
  bool PrintsAll() const { return options_.json && file_ == nullptr; }

  absl::Status Begin(const v1::TensorInfo& info) {
    if (!IsFloatDtype(info.dtype())) {
      return absl::UnimplementedError(absl::StrCat(options_.name, " has the type ", info.dtype()));
    }
    step_ = info.step();
    tensor_ = StoredTensor{.name = options_.name,
                           .dtype = info.dtype(),
                           .shape = {info.shape().begin(), info.shape().end()}};
    if (file_ == nullptr) return absl::OkStatus();
    return file_->Append(EncodeSafetensorsHeader(std::span(&*tensor_, 1)));
  }

  const ParamOptions& options_;
  File* const file_;
  std::optional<StoredTensor> tensor_;
  int64_t step_ = 0;
  std::string rest_;  // The start of an element.
  Statistics statistics_;
  std::vector<float> values_;
};

absl::Status Param(const ParamOptions& options, const Session& session) {
  std::optional<StagedPath> staged;
  std::optional<File> file;
  if (!options.out.empty()) {
    if (IsDirectory(options.out)) {
      return absl::InvalidArgumentError("--out " + options.out + " is a folder. Name a file.");
    }
    ZEROD_ASSIGN_OR_RETURN(StagedPath path, StagedPath::For(options.out));
    ZEROD_ASSIGN_OR_RETURN(file, File::Create(staged.emplace(std::move(path)).path()));
  }
  Receiver receiver(options, file ? &*file : nullptr);
  session.console.Doing(options.json ? "" : "Waiting for the end of the step");
  ZEROD_RETURN_IF_ERROR(session.client.GetParameter(
      options.job_id, options.name, [&](const v1::TensorInfo& info, std::string_view bytes) {
        return receiver.Take(info, bytes);
      }));
  if (file) {
    ZEROD_RETURN_IF_ERROR(file->Sync());
    ZEROD_RETURN_IF_ERROR(staged->Publish());
  }
  if (options.json) {
    session.Print(receiver.ToJson());
  } else {
    session.console.Lines(receiver.ToPage());
  }
  return absl::OkStatus();
}

}  // namespace

void AddParamCommand(Commands& commands) {
  auto [app, options] = AddRemote(commands, "param", "Show or save a tensor of a running job",
                                  {.job_id = true, .json = true}, Param);
  AddText(app, "NAME", options.name, "", "The tensor's name, as in the model's safetensors file")
      ->required();
  AddText(app, "--out", options.out, "FILE", "Save the tensor to this safetensors file");
}

}  // namespace zerod

#include "worker/rank/job/parameter_copy.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <random>
#include <span>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/status_macros.h"
#include "engine/zero/engine_state.h"

namespace zerod {
namespace {

constexpr int64_t kPieceElements = int64_t{1} << 20;

absl::Status NoSuchParameter(const std::vector<CheckpointTensor>& parameters,
                             const std::string& name) {
  constexpr size_t kShown = 8;
  std::vector<std::string> all;
  std::vector<std::string> alike;
  for (const CheckpointTensor& parameter : parameters) {
    all.push_back(parameter.name);
    if (parameter.name.find(name) != std::string::npos) alike.push_back(parameter.name);
  }
  const std::vector<std::string>& shown = alike.empty() ? all : alike;
  return absl::NotFoundError(absl::StrCat(
      "the model has no parameter '", name, "'. It has ",
      absl::StrJoin(std::span(shown).first(std::min(kShown, shown.size())), ", "),
      shown.size() > kShown ? absl::StrCat(" and ", shown.size() - kShown, " more") : ""));
}

absl::StatusOr<File> NamelessFile(const std::filesystem::path& dir) {
  ZEROD_RETURN_IF_ERROR(CreateDirectories(dir));
  const std::filesystem::path path = dir / absl::StrCat(".tensor-", std::random_device()());
  ZEROD_ASSIGN_OR_RETURN(File file, File::Create(path));
  ZEROD_RETURN_IF_ERROR(RemoveAll(path));
  return file;
}

}  // namespace

absl::StatusOr<TensorCopy> CopyParameter(EngineState& state, const std::string& name,
                                         const std::filesystem::path& dir) {
  std::vector<CheckpointTensor> parameters = state.View().header.tensors;
  std::erase_if(parameters, [](const CheckpointTensor& tensor) {
    return tensor.kind == CheckpointTensor::Kind::kBuffer;
  });
  const auto found = std::ranges::find_if(parameters, [&name](const CheckpointTensor& parameter) {
    return parameter.name == name || std::ranges::count(parameter.aliases, name) > 0;
  });
  if (found == parameters.end()) return NoSuchParameter(parameters, name);

  // After an error, rank 0 goes on with the collectives that the others expect.
  absl::StatusOr<File> file = absl::FailedPreconditionError("only rank 0 has the copy");
  if (state.world().is_global_zero()) file = NamelessFile(dir);
  const int64_t size = found->numel();
  const at::Tensor room = at::empty(std::min(size, kPieceElements),
                                    at::device(state.world().device()).dtype(at::kFloat));
  for (int64_t offset = 0; offset < size; offset += kPieceElements) {
    const at::Tensor piece = room.narrow(0, 0, std::min(size - offset, kPieceElements));
    state.ReadParameter(found->name, offset, piece);
    if (!file.ok()) continue;
    const at::Tensor values = piece.cpu();
    const absl::Status written =
        file->Append({static_cast<const char*>(values.const_data_ptr()), values.nbytes()});
    if (!written.ok()) file = written;
  }
  if (!file.ok()) return file.status();
  return TensorCopy{*std::move(file), found->shape, state.step_state().step};
}

}  // namespace zerod

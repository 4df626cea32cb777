#include "data/tokenizer/tokenizer.h"

#include <algorithm>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "core/status_macros.h"
#include "data/tokenizer/foreign_tokenizer.h"
#include "data/tokenizer/pipeline.h"
#include "data/tokenizer/tokenizer_config.h"
#include "data/tokenizer/tokenizer_json.h"
#include "storage/files.h"

namespace zerod {
namespace {

constexpr size_t kMaxTextBytes = size_t{512} << 20;  // Bpe numbers a word's units in 32 bits.
constexpr size_t kCutContextBytes = 512;
constexpr size_t kCutSearchBytes = size_t{64} << 10;
constexpr int kMaxCutAttempts = 64;

bool EndsWord(std::string_view text, size_t position) {
  if (IsContinuationByte(text[position])) return false;
  if (absl::ascii_isspace(text[position])) return !absl::ascii_isspace(text[position - 1]);
  return EndsWithWordCharacter(text.substr(0, position)) &&
         !StartsWithWordCharacter(text.substr(position));
}

absl::Status CheckText(std::string_view text) {
  if (text.size() > kMaxTextBytes) {
    return absl::InvalidArgumentError("the text runs for more than 512 MiB without a break");
  }
  if (ValidUtf8Length(text) != text.size()) {
    return absl::InvalidArgumentError("the text is not UTF-8");
  }
  return absl::OkStatus();
}

absl::Status ExplainMissingFile(const std::filesystem::path& dir) {
  for (const char* other : {"tokenizer.model", "vocab.json", "tekken.json"}) {
    if (!IsFile(dir / other)) continue;
    return absl::InvalidArgumentError(absl::StrCat(
        dir.string(), " has ", other, " but no tokenizer.json, which is the one that zerod reads. ",
        "Write it with transformers: AutoTokenizer.from_pretrained(DIR).save_pretrained(DIR)"));
  }
  return absl::InvalidArgumentError(
      absl::StrCat(dir.string(),
                   " has no tokenizer.json. Add one with the tokenizer's save_pretrained(), or "
                   "give --data JSON Lines with input_ids"));
}

size_t DecodedSize(const Pipeline& pipeline, int32_t id) {
  return pipeline.token_bytes.at(id).size();
}

// Encodes text[plain], and marks its tokens. Normalizers move offsets, so each is first turned into
// the decoded size of the text before it, which is the measure that tokens have too.
absl::Status EncodePlainAndMark(const PipelineRun& run, std::string_view text, Span plain,
                                std::span<const Span> spans, std::vector<bool>& marks) {
  const Place place = plain.begin == 0 ? Place::kStart : Place::kLater;
  const auto measure = [&](size_t offset) -> absl::StatusOr<size_t> {
    if (offset <= plain.begin) return 0;
    if (offset >= plain.end) return std::string_view::npos;
    Encoding before;
    const PipelineRun partial{run.pipeline, run.workspace, before};
    ZEROD_RETURN_IF_ERROR(
        partial.EncodePlain(text.substr(plain.begin, offset - plain.begin), place));
    size_t size = 0;
    for (const int32_t id : before.ids) size += DecodedSize(run.pipeline, id);
    return size;
  };
  std::vector<Span> measured;
  for (const Span& span : spans) {
    if (span.begin >= plain.end) break;
    if (span.end <= std::max(plain.begin, span.begin)) continue;
    ZEROD_ASSIGN_OR_RETURN(const size_t begin, measure(span.begin));
    ZEROD_ASSIGN_OR_RETURN(const size_t end, measure(span.end));
    measured.push_back({begin, end});
  }

  const size_t first = run.out.ids.size();
  ZEROD_RETURN_IF_ERROR(run.EncodePlain(text.substr(plain.begin, plain.end - plain.begin), place));
  auto next = measured.begin();
  size_t offset = 0;
  for (const int32_t id : std::span(run.out.ids).subspan(first)) {
    while (next != measured.end() && next->end <= offset) ++next;
    offset += DecodedSize(run.pipeline, id);
    marks.push_back(next != measured.end() && next->begin < offset);
  }
  return absl::OkStatus();
}

}  // namespace

class Tokenizer::State {
 public:
  explicit State(Pipeline pipeline, std::optional<ForeignTokenizer> foreign = {})
      : pipeline_(std::move(pipeline)), foreign_(std::move(foreign)) {}

  const Pipeline& pipeline() const { return pipeline_; }
  const ForeignTokenizer* foreign() const { return foreign_ ? &*foreign_ : nullptr; }

  // Lends `work` a workspace that no other thread has.
  absl::Status Run(Encoding& out, absl::FunctionRef<absl::Status(PipelineRun)> work) {
    std::unique_ptr<Bpe::Workspace> workspace = Borrow();
    absl::Status status = work({pipeline_, *workspace, out});
    const absl::MutexLock lock(mutex_);
    idle_.push_back(std::move(workspace));
    return status;
  }

  absl::Status Encode(std::string_view text, Place place, bool show_seams, Encoding& out) {
    ZEROD_RETURN_IF_ERROR(CheckText(text));
    if (foreign_) return foreign_->Encode(text, place, {}, out, nullptr);
    return Run(out, [&](PipelineRun run) {
      run.show_seams = show_seams;
      return run.Encode(text, place);
    });
  }

  // Whether the text around `position` has the same tokens and the same seams in two halves.
  absl::StatusOr<bool> CanCut(std::string_view text, size_t position) {
    size_t begin = position - kCutContextBytes;
    size_t end = position + kCutContextBytes;
    while (begin < position && IsContinuationByte(text[begin])) ++begin;
    while (end > position && IsContinuationByte(text[end])) --end;
    const auto encode = [&](size_t from, size_t to, Encoding& out) {
      return Encode(text.substr(from, to - from), Place::kAfterCut, /*show_seams=*/true, out);
    };
    Encoding whole;
    Encoding halves;
    ZEROD_RETURN_IF_ERROR(encode(begin, end, whole));
    ZEROD_RETURN_IF_ERROR(encode(begin, position, halves));
    ZEROD_RETURN_IF_ERROR(encode(position, end, halves));
    return whole.ids == halves.ids;
  }

 private:
  std::unique_ptr<Bpe::Workspace> Borrow() {
    const absl::MutexLock lock(mutex_);
    if (idle_.empty()) return std::make_unique<Bpe::Workspace>();
    std::unique_ptr<Bpe::Workspace> workspace = std::move(idle_.back());
    idle_.pop_back();
    return workspace;
  }

  const Pipeline pipeline_;
  const std::optional<ForeignTokenizer> foreign_;
  absl::Mutex mutex_;
  std::vector<std::unique_ptr<Bpe::Workspace>> idle_ ABSL_GUARDED_BY(mutex_);
};

absl::StatusOr<Tokenizer> Tokenizer::LoadFolder(const std::filesystem::path& model_dir) {
  const std::filesystem::path file = model_dir / "tokenizer.json";
  if (!IsFile(file)) return ExplainMissingFile(model_dir);
  ZEROD_ASSIGN_OR_RETURN(const TokenizerConfig config, ReadTokenizerConfig(model_dir));
  ZEROD_ASSIGN_OR_RETURN(Pipeline pipeline, ReadTokenizerJson(file, config));
  return Tokenizer(std::make_shared<State>(std::move(pipeline)));
}

absl::StatusOr<Tokenizer> Tokenizer::Load(const std::filesystem::path& file) {
  ZEROD_ASSIGN_OR_RETURN(Pipeline pipeline, ReadTokenizerJson(file, {}));
  return Tokenizer(std::make_shared<State>(std::move(pipeline)));
}

absl::StatusOr<Tokenizer> Tokenizer::LoadThrough(std::shared_ptr<Transformers> transformers,
                                                 const std::filesystem::path& model_dir) {
  ForeignTokenizer foreign{std::move(transformers), model_dir};
  ZEROD_ASSIGN_OR_RETURN(Pipeline pipeline, foreign.Load());
  return Tokenizer(std::make_shared<State>(std::move(pipeline), std::move(foreign)));
}

absl::Status Tokenizer::Encode(std::string_view text, Encoding& out) const {
  return state_->Encode(text, Place::kStart, /*show_seams=*/false, out);
}

absl::Status Tokenizer::EncodeContinuation(std::string_view text, Encoding& out) const {
  return state_->Encode(text, Place::kAfterCut, /*show_seams=*/false, out);
}

absl::Status Tokenizer::EncodeDocument(std::string_view text, Encoding& out) const {
  out.ids.insert(out.ids.end(), leading_ids().begin(), leading_ids().end());
  ZEROD_RETURN_IF_ERROR(Encode(text, out));
  out.ids.insert(out.ids.end(), trailing_ids().begin(), trailing_ids().end());
  return absl::OkStatus();
}

absl::Status Tokenizer::EncodeAndMark(std::string_view text, std::span<const Span> spans,
                                      Encoding& out, std::vector<bool>& marks) const {
  ZEROD_RETURN_IF_ERROR(CheckText(text));
  if (const auto* foreign = state_->foreign()) {
    return foreign->Encode(text, Place::kStart, spans, out, &marks);
  }
  return state_->Run(out, [&](const PipelineRun& run) {
    for (size_t from = 0; from < text.size();) {
      const std::optional<AddedTokens::Match> match = run.pipeline.raw_tokens.Find(text, from);
      const size_t end = match.has_value() ? match->with_space.begin : text.size();
      if (end > from)
        ZEROD_RETURN_IF_ERROR(EncodePlainAndMark(run, text, {from, end}, spans, marks));
      if (!match.has_value()) break;
      while (!spans.empty() && spans[0].end <= std::max(match->content.begin, spans[0].begin)) {
        spans = spans.subspan(1);
      }
      out.ids.push_back(match->id);
      marks.push_back(!spans.empty() && spans[0].begin < match->content.end);
      from = match->with_space.end;
    }
    return absl::OkStatus();
  });
}

// Most tokenizers split where a word ends, but not all and not always: Llama 3 joins a newline to
// punctuation, and an added token may hold anything. So each place is tried on the text around it.
absl::StatusOr<size_t> Tokenizer::FindCut(std::string_view text) const {
  if (text.size() <= 2 * kCutContextBytes) return 0;
  const size_t last = text.size() - kCutContextBytes - 1;
  const size_t first = std::max(kCutContextBytes, last - std::min(last, kCutSearchBytes));
  int attempts = 0;
  for (size_t cut = last; cut > first && attempts < kMaxCutAttempts; --cut) {
    if (!EndsWord(text, cut)) continue;
    ++attempts;
    ZEROD_ASSIGN_OR_RETURN(const bool can_cut, state_->CanCut(text, cut));
    if (can_cut) return cut;
  }
  return 0;
}

std::string Tokenizer::Decode(std::span<const int32_t> ids) const {
  if (const auto* foreign = state_->foreign()) return foreign->Decode(ids);
  const auto& token_bytes = state_->pipeline().token_bytes;
  std::string text;
  for (const int32_t id : ids) {
    const auto found = token_bytes.find(id);
    text += found != token_bytes.end() ? found->second : absl::StrCat("<token ", id, ">");
  }
  return text;
}

const std::vector<int32_t>& Tokenizer::leading_ids() const {
  return state_->pipeline().leading_ids;
}

const std::vector<int32_t>& Tokenizer::trailing_ids() const {
  return state_->pipeline().trailing_ids;
}

std::optional<int32_t> Tokenizer::eos_id() const { return state_->pipeline().eos_id; }

bool Tokenizer::IsAdded(int32_t id) const { return state_->pipeline().added_ids.contains(id); }

const std::map<std::string, std::string>* Tokenizer::foreign_names() const {
  return state_->foreign() != nullptr ? &state_->foreign()->named_tokens : nullptr;
}

}  // namespace zerod

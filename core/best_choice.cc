#include "core/best_choice.h"

#include <algorithm>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "core/number_text.h"

namespace zerod {

std::optional<BestChoice> BestChoice::In(const JobDescription& job,
                                         const std::string& eval_fingerprint) {
  const auto text = job.find(kBestKey);
  const auto rows = job.find(kEvalFingerprintKey);
  if (text == job.end() || rows == job.end() || rows->second != eval_fingerprint) return {};
  const std::vector<std::string> words = absl::StrSplit(text->second, ' ');
  BestChoice choice;
  if (words.size() != 3 || !absl::SimpleAtoi(words[0], &choice.step) ||
      !absl::SimpleAtod(words[1], &choice.loss) ||
      !absl::SimpleAtoi(words[2], &choice.worse_since)) {
    return {};
  }
  return choice;
}

std::string BestChoice::Format() const {
  return absl::StrCat(step, " ", ExactText(loss), " ", worse_since);
}

bool BestChoice::Consider(int64_t its_step, double its_loss) {
  const bool is_better = its_loss < loss;  // NaN never is.
  // The count comes from a checkpoint, so it may have any value.
  const int worse = std::min(worse_since, std::numeric_limits<int>::max() - 1) + 1;
  *this = is_better ? BestChoice{its_step, its_loss} : BestChoice{step, loss, worse};
  return is_better;
}

}  // namespace zerod

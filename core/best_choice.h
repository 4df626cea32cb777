// Which evaluation has been the best so far. A checkpoint stores it under kBestKey.

#ifndef ZEROD_CORE_BEST_CHOICE_H_
#define ZEROD_CORE_BEST_CHOICE_H_

#include <cstdint>
#include <limits>
#include <optional>
#include <string>

#include "core/job_description.h"

namespace zerod {

// Under --out. It is a folder of checkpoints that have only weights.
inline constexpr char kBestDir[] = "best";

struct BestChoice {
  // Nothing unless the checkpoint's `job` has a choice, which was made on those evaluation rows.
  static std::optional<BestChoice> In(const JobDescription& job,
                                      const std::string& eval_fingerprint);
  std::string Format() const;
  std::string tag() const { return "step-" + std::to_string(step); }

  // Returns whether these weights are now the best. On a tie, the earlier ones stay.
  bool Consider(int64_t its_step, double its_loss);

  int64_t step = 0;  // 0: there is none.
  double loss = std::numeric_limits<double>::infinity();
  int worse_since = 0;  // Evaluations.
};

}  // namespace zerod

#endif  // ZEROD_CORE_BEST_CHOICE_H_

// A job's inputs that are in an object store.

#ifndef ZEROD_JOB_PREPARE_STORED_INPUTS_H_
#define ZEROD_JOB_PREPARE_STORED_INPUTS_H_

#include "absl/status/status.h"
#include "job/prepare/observer.h"
#include "job/prepare/train_options.h"

namespace zerod {

// Downloads each, and puts its copy's path in place of its URL.
absl::Status DownloadInputs(TrainOptions& options, Observer& observer, bool with_weights = true);

}  // namespace zerod

#endif  // ZEROD_JOB_PREPARE_STORED_INPUTS_H_

// Whether a job runs on this machine's GPUs, and what follows from that.

#ifndef ZEROD_JOB_PREPARE_JOB_GPUS_H_
#define ZEROD_JOB_PREPARE_JOB_GPUS_H_

#include <string>

#include "absl/status/status.h"
#include "job/plan/resolve_config.h"
#include "job/prepare/train_options.h"

namespace zerod {

// Sets `options.gpus` to those that the rank program can use, unless --device is cpu. With cuda,
// to have none is an error. With auto, the program is asked only if the machine shows some sign of
// a GPU, since it takes a while to start.
absl::Status FindGpus(TrainOptions& options);

// Gives `request` the memory and the precision of `options.gpus`, and by default a worker for each.
void PlanForGpus(const TrainOptions& options, ConfigRequest& request);

// "2 workers of 4 threads", or "2 workers on NVIDIA H200".
std::string DescribeWorkers(const TrainOptions& options, int workers, int threads);
// " with FP8", and whether it is emulated.
std::string DescribeFp8(const TrainOptions& options);

}  // namespace zerod

#endif  // ZEROD_JOB_PREPARE_JOB_GPUS_H_

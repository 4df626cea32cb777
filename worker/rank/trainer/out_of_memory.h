// Turns a failed allocation into advice.

#ifndef ZEROD_WORKER_RANK_TRAINER_OUT_OF_MEMORY_H_
#define ZEROD_WORKER_RANK_TRAINER_OUT_OF_MEMORY_H_

#include <exception>

#include "zerod/job.h"

namespace zerod {

// If `error` says that the device of a built-in model's job is full, throws an Error that adds what
// the job needs and the flags with which it would fit.
void ExplainIfOutOfMemory(const Job& job, const std::exception& error);

}  // namespace zerod

#endif  // ZEROD_WORKER_RANK_TRAINER_OUT_OF_MEMORY_H_

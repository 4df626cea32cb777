// For a program that a coordinator's workers start: `zerod train --rank-program PATH`.
// Only this header and zerod/program.h need gRPC at link time (the target zerod::job).

#ifndef ZEROD_JOB_H_
#define ZEROD_JOB_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "zerod/world.h"

namespace zerod {

class StepAuthority;
struct JobSpec;

// One rank's view of its job. Only zerod implements it.
class Job {
 public:
  virtual ~Job() = default;

  virtual const World& world() const = 0;
  // DeepSpeed's JSON, with every value resolved.
  virtual const std::string& config() const = 0;
  // How many steps the job takes.
  virtual int64_t steps() const = 0;
  virtual const std::string& out_dir() const = 0;
  // For the EngineOptions of the one engine whose steps are the job's. It must have config().
  virtual std::shared_ptr<StepAuthority> coordinator() const = 0;
  // Rank 0's goes into each checkpoint, so set it before Step(). It is back once the engine exists.
  virtual std::string& user_state() = 0;
  // Throws if the job has gone on without this rank. Call it just before writing a result.
  virtual void RequireCurrent() const = 0;
  // The mean loss over `targets` held-out targets, of the weights after `step` steps. Rank 0's
  // shows in the job's events, its status and its summary; on other ranks the call does nothing.
  virtual void ReportEvaluation(int64_t step, double loss, int64_t targets) = 0;
  // What the job's summary will give as `weights_hash`.
  virtual void set_weights_hash(std::string hash) = 0;

  // Not part of the API.
  virtual const JobSpec& spec() const = 0;
};

// Joins the job, runs `train`, tells the coordinator how it ended, and returns main()'s status.
// After a failure or a resize, `train` runs in a new process, and its engine begins at a
// checkpoint: so choose the data by Engine::steps() and micro_batch(), and set initial weights
// only if steps() is 0. No other engine is saved. Step() leaves `train` by an
// exception when the ranks are to stop, which `catch (...)` must throw again.
// Call it before starting any thread, since it confines the process to the worker's roots.
int RunRank(const std::function<void(Job&)>& train);

}  // namespace zerod

#endif  // ZEROD_JOB_H_

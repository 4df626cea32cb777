// A job with every choice made: what preparation produces, and the coordinator and ranks run.

#ifndef ZEROD_CORE_JOB_SPEC_H_
#define ZEROD_CORE_JOB_SPEC_H_

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "core/batch_plan.h"
#include "core/config/config.h"
#include "core/replica_plan.h"
#include "core/worker_counts.h"

namespace zerod {

// Marks a --model or --data as a name that a rank program has registered, and not a path.
inline constexpr char kRegisteredPrefix[] = "registered:";

// A Hugging Face model, trained on tokenized data.
struct BuiltInSpec {
  std::string model_dir;
  std::string model_config;  // The text of its config.json.
  bool from_scratch = false;
  std::optional<std::string> chat_template;  // The text of --chat-template.
  std::string token_cache;                   // The data, for TokenCache::Open().
  std::string eval_cache;                    // Likewise. Empty: no evaluation.
  std::set<int32_t> end_tokens;              // Those that end the data's answers.

  // What fixes the model, whatever becomes of `model_dir`. Release 0.1 recorded none of these.
  std::optional<std::string> own_files;        // A folder with copies of its small files.
  std::optional<std::string> weights_digest;   // See models/hf/weights_digest.h.
  std::optional<Precision> weights_precision;  // Of the stored weights, if they all have one.
  std::optional<std::string> revision;         // --revision, as typed.

  int vocab = 0;  // If added tokens have made it other than the config's.
  std::set<int32_t>
      trained_tokens;          // LoRA trains their rows of the embedding and the output layer.
  std::string adapter_digest;  // Of the adapter that it starts from, which is in `own_files`.
  bool omits_base = false;     // Checkpoints leave out LoRA's frozen base.
  bool no_merge = false;       // The result is the adapter alone.

  // transformers' own module is trained, in Python.
  bool transformers = false;
  bool trust_remote_code = false;
  std::string peft_config;  // The adapter_config.json that PEFT is given. Empty: no adapter.

  // Those of its files and folders that it has.
  std::vector<std::string*> paths() {
    std::vector<std::string*> all = {&model_dir, &token_cache, &eval_cache};
    if (own_files) all.push_back(&*own_files);
    std::erase_if(all, [](const std::string* path) { return path->empty(); });
    return all;
  }
  // Where the config and the tokenizer are read.
  const std::string& files_dir() const { return own_files ? *own_files : model_dir; }
  // Whether LoRA's frozen base, as training holds it, is less exact than the one in `model_dir`.
  bool RoundsItsBase(const TrainConfig& config) const {
    return !from_scratch && config.lora.rank > 0 &&
           (config.quantize ||
            (config.precision != Precision::kFp32 && weights_precision != config.precision));
  }

  // Whether a job that resumes from a checkpoint still needs the weights in `model_dir`.
  bool RereadsItsBase(const TrainConfig& config) const {
    return omits_base || RoundsItsBase(config);
  }

  bool operator==(const BuiltInSpec&) const = default;
};

// A model and data by the names that the workers' rank program has registered (zerod/program.h).
struct ProgramSpec {
  std::string model;
  std::string data;
  std::string eval_data;  // Empty: no evaluation.

  bool operator==(const ProgramSpec&) const = default;
};

// A Python program with a training loop of its own. Its job has no `steps`.
struct ScriptSpec {
  std::vector<std::string> args;  // As after `python`.
  std::string directory;
  bool no_local_rank = false;

  bool is_module() const { return args.size() > 1 && args[0] == "-m"; }
  const std::string& name() const { return args.at(is_module() ? 1 : 0); }

  bool operator==(const ScriptSpec&) const = default;
};

using WorkloadSpec = std::variant<BuiltInSpec, ProgramSpec, ScriptSpec>;

// Paths are absolute, as the workers see them, or URLs (core/url.h).
struct JobSpec {
  // What is trained.
  WorkloadSpec workload;
  std::string config_json;  // For ParseConfig(). It means the same on any number of workers.
  int64_t steps = 0;
  std::optional<int64_t> row_limit;  // See BatchPlan.
  bool shuffle = true;
  std::vector<DataPart> data_parts;  // See BatchPlan.
  int64_t eval_every = 0;            // Steps between two evaluations. 0: only after the last.
  bool keep_best = false;            // The result has the weights of the least evaluation loss.
  int patience = 0;  // It ends after so many evaluations in a row that are no better. 0: never.
  bool only_evaluates = false;  // It has no `steps`, no optimizer and no result.

  // What is written.
  std::string out_dir;
  Precision export_precision = Precision::kFp32;
  int64_t checkpoint_every = 0;     // Steps between two saves. 0: not by steps.
  double checkpoint_seconds = 600;  // The longest time between two saves. 0: not by time.
  int keep_checkpoints = 2;
  std::string trace_file;             // Where the ranks write a trace of their steps. Empty: none.
  std::optional<std::string> run_id;  // See job/output/run_id.h.

  // How it gets over faults.
  int64_t replicate_every = kReplicateOff;  // Steps between two replicas, or kReplicateAuto.
  int64_t stall_seconds = 0;  // How long a step may stand still before it is a fault. 0: for ever.

  // Where it runs.
  int workers = 1;      // The most that it uses.
  int min_workers = 0;  // 0: it starts on all of `workers`, and continues on any number.
  std::optional<WorkerCounts> fitting_workers;  // Those on which it fits in memory, if known.
  std::string device;                           // "cpu" or "cuda". Empty: any.
  int threads = 1;                              // Of each rank.
  // If set, each generation's `threads` is this many, or its share of the cores if that is less.
  std::optional<int> most_threads;

  // What preparation found. To resume the job, a run must match the first two. It keeps the rest.
  std::string model_fingerprint;
  std::string data_fingerprint;
  std::string eval_fingerprint;  // With `keep_best`: losses compare only on the same rows.
  int batch_workers = 1;   // The number of workers for which the config's batch keys were read.
  bool fast_bf16 = false;  // Whether the machine's fastest precision, the default, was bf16.

  // Each is null if the workload is of another kind.
  const BuiltInSpec* built_in() const { return std::get_if<BuiltInSpec>(&workload); }
  const ProgramSpec* program() const { return std::get_if<ProgramSpec>(&workload); }
  const ScriptSpec* script() const { return std::get_if<ScriptSpec>(&workload); }

  bool EvaluatesAfter(int64_t step) const {
    const bool has_data = built_in() != nullptr
                              ? !built_in()->eval_cache.empty()
                              : program() != nullptr && !program()->eval_data.empty();
    return has_data && (step >= steps || (eval_every > 0 && step % eval_every == 0));
  }
  bool merges() const { return built_in() == nullptr || !built_in()->no_merge; }

  // A folder, kRegisteredPrefix and a name, or a script.
  std::string model_name() const {
    if (script() != nullptr) return script()->name();
    return program() != nullptr ? kRegisteredPrefix + program()->model : built_in()->model_dir;
  }

  bool operator==(const JobSpec&) const = default;
};

// JobSpec::data_fingerprint for a rank program's data.
inline std::string RegisteredDataFingerprint(const std::string& name, int64_t rows,
                                             const std::string& version) {
  return name + " (" + std::to_string(rows) + " rows, version '" + version + "')";
}

}  // namespace zerod

#endif  // ZEROD_CORE_JOB_SPEC_H_

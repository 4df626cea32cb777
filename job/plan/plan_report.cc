#include "job/plan/plan_report.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "core/config/config_values.h"
#include "core/number_text.h"
#include "job/plan/memory_estimate.h"
#include "job/plan/memory_fit.h"
#include "models/spec/lora_layout.h"
#include "nlohmann/json.hpp"

namespace zerod {
namespace {

using Json = nlohmann::ordered_json;

struct Layout {
  int stage = 0;
  Offload offload = Offload::kNone;
  MemoryFit fit;
};

std::vector<Layout> ListLayouts(const Plan& plan) {
  std::vector<Layout> layouts;
  for (int stage = 0; stage <= 3; ++stage) {
    for (const Offload offload : {Offload::kNone, Offload::kHost, Offload::kDisk}) {
      if (offload != Offload::kNone && stage == 0) continue;
      const TrainConfig config = WithLayout(plan.resolved.config, stage, offload);
      layouts.push_back({stage, offload, MeasureFit(plan.request, config)});
    }
  }
  return layouts;
}

std::array<std::pair<std::string_view, int64_t>, 6> Terms(const WorkerMemory& memory) {
  return {{{"program", memory.program},
           {"weights", memory.weights},
           {"gradients", memory.gradients},
           {"optimizer", memory.optimizer},
           {"buffers", memory.buffers},
           {"activations", memory.activations}}};
}

int64_t CountTrained(const Plan& plan) {
  const LoraConfig& lora = plan.resolved.config.lora;
  return lora.rank == 0 ? CountParameters(plan.request.model)
                        : CountAdapterParameters(plan.request.model, lora).value();
}

// The job's config, and the accumulation that it means on these workers if DeepSpeed has one.
std::string ShownConfig(const Plan& plan) {
  FlatJson values = FlattenJson(plan.resolved.config_json).value();
  const int64_t micro_batches = plan.resolved.config.batch.micro_batches;
  const int64_t sharers = DataParallelSize(values, plan.request.workers);
  if (micro_batches % sharers == 0) {
    values.emplace(kAccumulationKey, JsonLeaf::Whole(micro_batches / sharers));
  }
  return WriteJson(values);
}

std::string DescribeLayouts(const Plan& plan) {
  const auto gib = [](int64_t bytes) { return static_cast<double>(bytes) / 0x1p30; };
  const ZeroConfig& chosen = plan.resolved.config.zero;
  const Offload chosen_offload =
      !chosen.optimizer_path.empty() || !chosen.param_path.empty() ? Offload::kDisk
      : chosen.offload_optimizer || chosen.offload_param           ? Offload::kHost
                                                                   : Offload::kNone;
  std::string table =
      " stage  offload  weights  gradients  optimizer  activations  other    total fits";
  for (const auto& [stage, offload, fit] : ListLayouts(plan)) {
    const bool is_chosen = stage == chosen.stage && offload == chosen_offload;
    if (offload == Offload::kDisk && stage < 3 && !is_chosen) continue;
    const WorkerMemory& needed = fit.needed;
    absl::StrAppendFormat(&table, "\n%c%5d %8s %8.2f %10.2f %10.2f %12.2f %6.2f %8.2f %4s",
                          is_chosen ? '>' : ' ', stage,
                          offload == Offload::kHost ? absl::StrFormat("%.2f", gib(needed.offloaded))
                          : offload == Offload::kDisk ? "disk"
                                                      : "no",
                          gib(needed.weights), gib(needed.gradients), gib(needed.optimizer),
                          gib(needed.activations), gib(needed.program + needed.buffers),
                          gib(fit.device_bytes()), fit.fits() ? "yes" : "no");
  }
  return table;
}

struct Replicas {
  std::string why_off;  // Empty if they are on.
  int64_t bytes = 0;    // Of host memory, for each worker.
};

// The ranks decide, by the memory that is then spare.
Replicas PlanReplicas(const Plan& plan, const MemoryFit& fit) {
  const ConfigRequest& request = plan.request;
  const TrainConfig& config = plan.resolved.config;
  const bool is_auto = plan.replicate_every == kReplicateAuto;
  if (plan.replicate_every == kReplicateOff) return {"of --replicate-every"};
  if (fit.needed.disk() > 0) return {"the state is offloaded to disk"};
  if (is_auto && request.workers == 1) return {"there is no other worker"};
  const int on_host = std::clamp(request.workers_per_device, 1, request.workers);
  std::vector<std::string> hosts(request.workers);
  for (int rank = 0; rank < request.workers; ++rank) hosts[rank] = absl::StrCat(rank / on_host);
  const bool with_frozen = config.lora.rank == 0 || request.from_scratch;
  const std::vector<int64_t> shards(
      hosts.size(), EstimateCheckpoint(request.model, config, with_frozen) / request.workers);
  const int64_t bytes = ReplicaBytesOn(hosts[0], hosts, shards) / on_host;
  const std::optional<int64_t> has = fit.on_gpu ? fit.host_available : fit.available;
  const int64_t spare = has.value_or(0) - (fit.on_gpu ? fit.needed.offloaded : fit.device_bytes());
  if (has &&
      static_cast<double>(bytes) > (is_auto ? kAutoMemoryShare : 1) * static_cast<double>(spare))
    return {absl::StrCat("they would take ", FormatGiB(bytes), " of host memory a worker")};
  return {.bytes = bytes};
}

std::string DescribeReplicas(const Plan& plan, const MemoryFit& fit) {
  const Replicas replicas = PlanReplicas(plan, fit);
  if (!replicas.why_off.empty())
    return absl::StrCat("No replicas, because ", replicas.why_off,
                        ".\nA fault repeats the steps since the last checkpoint.");
  return absl::StrCat(
      "Replicas take ", FormatGiB(replicas.bytes), " more of host memory a worker.\n",
      plan.replicate_every == kReplicateAuto
          ? "They are made in 3% of the time, and a fault repeats the steps since the last."
          : absl::StrCat("A fault repeats at most ", Counted(plan.replicate_every, "step"), "."));
}

Json ToJson(const MemoryFit& fit) {
  Json terms = Json::object();
  for (const auto& [name, bytes] : Terms(fit.needed)) terms[std::string(name)] = bytes;
  return {{"bytes_per_worker", fit.device_bytes()},
          {"offloaded_bytes", fit.needed.offloaded},
          {"disk_bytes", fit.needed.disk()},
          {"fits", fit.fits()},
          {"memory", std::move(terms)}};
}

}  // namespace

std::string DescribePlan(const Plan& plan, bool with_config) {
  const auto indented = [](std::string_view text) {
    return absl::StrCat("  ", absl::StrReplaceAll(text, {{"\n", "\n  "}}));
  };
  const TrainConfig& config = plan.resolved.config;
  const ConfigRequest& request = plan.request;
  const MemoryFit fit = MeasureFit(request, config);
  std::vector<std::string> parts = {
      absl::StrCat(fit.fits() ? "It fits" : "It does not fit", ". At stage ", config.zero.stage,
                   ", a worker needs ", FormatGiB(fit.device_bytes()),
                   fit.available ? " and has " + FormatGiB(*fit.available) : "", ".")};
  if (fit.on_gpu && fit.needed.offloaded > 0) {
    absl::StrAppend(&parts[0], "\nIn the host's memory, it needs ", FormatGiB(fit.needed.offloaded),
                    fit.host_available ? " and has " + FormatGiB(*fit.host_available) : "", ".");
  }
  if (fit.needed.disk() > 0)
    absl::StrAppend(&parts[0], "\nOn disk, it needs ", FormatGiB(fit.needed.disk()), ".");
  absl::StrAppendFormat(
      &parts[0],
      "\nModel: %s, with %d parameters%s\nData:  %s\nRun:   %s of %s of %s, in %s, on %s%s",
      plan.model, CountParameters(request.model),
      config.lora.rank > 0 ? absl::StrCat(config.quantize ? ", in NF4, and " : ", frozen, and ",
                                          CountTrained(plan), " in adapters")
                           : "",
      plan.data, Counted(plan.resolved.steps, "step"),
      absl::StrCat(config.batch.micro_batches,
                   config.batch.micro_batches == 1 ? " micro-batch" : " micro-batches"),
      Counted(config.batch.rows, "row"), PrecisionName(config.precision),
      Counted(request.workers, "worker"), plan.gpu.empty() ? "" : " (" + plan.gpu + ")");
  parts.push_back(absl::StrCat("GiB that a worker needs for rows of ", request.longest_row,
                               " tokens", fit.on_gpu ? " (the total is the GPU's):\n" : ":\n",
                               DescribeLayouts(plan)));
  parts.push_back(DescribeReplicas(plan, fit));
  if (!plan.marked_row.empty()) {
    parts.push_back("The first row, with its targets marked:\n" + indented(plan.marked_row));
  }
  if (with_config) parts.push_back("Config:\n" + indented(ShownConfig(plan)));
  return absl::StrJoin(parts, "\n\n");
}

std::string PlanToJson(const Plan& plan) {
  const MemoryFit fit = MeasureFit(plan.request, plan.resolved.config);
  Json json = {{"config", Json::parse(ShownConfig(plan))},
               {"warnings", plan.warnings},
               {"parameters", CountParameters(plan.request.model)},
               {"trained_parameters", CountTrained(plan)},
               {"workers", plan.request.workers},
               {"device", plan.request.gpu_host ? "cuda" : "cpu"},
               {"gpu", plan.gpu.empty() ? Json() : Json(plan.gpu)},
               {"implementation", plan.request.model.outline ? "transformers" : "native"},
               {"steps", plan.resolved.steps},
               {"row_tokens", plan.request.longest_row},
               {"data", plan.data},
               {"row", plan.marked_row},
               {"available_bytes", fit.available ? Json(*fit.available) : Json()}};
  json.update(ToJson(fit));
  json["replica_bytes"] = PlanReplicas(plan, fit).bytes;
  for (const Layout& layout : ListLayouts(plan)) {
    Json entry = {{"stage", layout.stage}, {"offload", layout.offload != Offload::kNone}};
    entry.update(ToJson(layout.fit));
    json[layout.offload == Offload::kDisk ? "disk_layouts" : "layouts"].push_back(std::move(entry));
  }
  // In ASCII, since the row may hold characters that a terminal acts on.
  return json.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
}

}  // namespace zerod

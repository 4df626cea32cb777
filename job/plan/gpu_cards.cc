#include "job/plan/gpu_cards.h"

#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"

namespace zerod {
namespace {

struct Card {
  std::string_view name;
  int capability;
  int64_t mib;  // As nvidia-smi shows it.
};

constexpr Card kCards[] = {
    {"a10", 86, 23028},       {"a40", 86, 46068},           {"a100-40", 80, 40960},
    {"a100-80", 80, 81920},   {"b200", 100, 183359},        {"gh200", 90, 97871},
    {"h100", 90, 81559},      {"h100-nvl", 90, 95830},      {"h200", 90, 143771},
    {"l4", 89, 23034},        {"l40s", 89, 46068},          {"rtx-3090", 86, 24576},
    {"rtx-4090", 89, 24564},  {"rtx-5090", 120, 32607},     {"rtx-6000-ada", 89, 49140},
    {"rtx-a6000", 86, 49140}, {"rtx-pro-6000", 120, 97887}, {"t4", 75, 15360},
    {"v100", 70, 32768}};

std::string Plain(std::string_view name) {
  return absl::StrReplaceAll(absl::AsciiStrToLower(name),
                             {{"-", ""}, {"_", ""}, {" ", ""}, {"gb", ""}});
}

}  // namespace

absl::StatusOr<Gpu> FindGpuCard(std::string_view name) {
  const std::string wanted = Plain(name);
  std::string known;
  for (const Card& card : kCards) {
    const bool is_usable = card.capability >= kLeastCapability;
    if (is_usable) absl::StrAppend(&known, known.empty() ? "" : ", ", card.name);
    if (Plain(card.name) != wanted) continue;
    if (is_usable) {
      return Gpu{.name = std::string(card.name),
                 .capability = card.capability,
                 .memory_bytes = card.mib << 20};
    }
    return absl::InvalidArgumentError(
        absl::StrCat("--gpu ", name, " is too old: zerod needs Ampere or later"));
  }
  return absl::InvalidArgumentError(
      absl::StrCat("--gpu: '", name, "' is not a known card. Those are ", known,
                   ". For another, name a similar one and give its --worker-memory"));
}

}  // namespace zerod

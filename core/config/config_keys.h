// Every config key that zerod knows, and its fate. The tables of docs/config.md are made from it.

#ifndef ZEROD_CORE_CONFIG_CONFIG_KEYS_H_
#define ZEROD_CORE_CONFIG_CONFIG_KEYS_H_

#include <span>
#include <string>
#include <string_view>

namespace zerod {

inline constexpr int kMaxBatchRows = 10'000'000;

struct ConfigKey {
  enum class Fate {
    kHonoured,
    kNoEffect,  // It only tunes DeepSpeed's own machinery.
    kRefused,   // To ignore it would train something else.
  };
  // kFraction is at least 0 and below 1, and kBetas is two of those.
  enum class Type { kBool, kWhole, kNumber, kFraction, kBetas, kChoice, kText, kNames };

  // "section.*" stands for each key of the section that has no entry of its own.
  std::string path;
  Fate fate = Fate::kHonoured;
  // What an honoured key means, in Markdown. For the others, why that is their fate.
  std::string_view note;

  // Of an honoured key. The bounds are inclusive, and the choices are separated by ", ".
  Type type = Type::kBool;
  double min = 0;
  double max = 0;
  std::string_view choices;
  std::string_view fallback;  // The default, in Markdown.

  // The JSON value, if any, with which the key asks for nothing. With any other, a key that has no
  // effect gets a warning of its own.
  std::string_view off;

  // The section that a wildcard covers, or else the path.
  std::string_view stem() const;
};

std::span<const ConfigKey> ConfigKeys();

// The entry that covers `path`, or null.
const ConfigKey* FindKey(std::string_view path);
// The first entry inside `section`, or null if there is no such section.
const ConfigKey* FirstKeyUnder(std::string_view section);

// Whether the weights that a job ends with depend on the value at `path`.
bool ShapesTheTraining(std::string_view path);

}  // namespace zerod

#endif  // ZEROD_CORE_CONFIG_CONFIG_KEYS_H_

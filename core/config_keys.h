// Every config key that zerod knows, and its fate.

#ifndef ZEROD_CORE_CONFIG_KEYS_H_
#define ZEROD_CORE_CONFIG_KEYS_H_

#include <span>
#include <string_view>

namespace zerod {

inline constexpr int kMaxBatchRows = 10'000'000;

struct ConfigKey {
  enum class Fate {
    kHonoured,
    kNoEffect,  // It only tunes DeepSpeed's own machinery.
    kRefused,   // To ignore it would train something else.
  };
  enum class Type { kBool, kWhole, kNumber, kBetas, kChoice, kText, kNames };

  // "section.*" stands for each key of the section that has no entry of its own.
  std::string_view path;
  Fate fate = Fate::kHonoured;

  // Of an honoured key. The bounds are inclusive, and the choices are separated by ", ".
  Type type = Type::kBool;
  double min = 0;
  double max = 0;
  std::string_view choices;

  // Of a refused key: why, and the JSON value, if any, with which it asks for nothing.
  std::string_view reason;
  std::string_view off;
};

std::span<const ConfigKey> ConfigKeys();

// The entry that covers `path`, or null.
const ConfigKey* FindKey(std::string_view path);

// Whether the weights that a job ends with depend on the value at `path`.
bool ShapesTheTraining(std::string_view path);

}  // namespace zerod

#endif  // ZEROD_CORE_CONFIG_KEYS_H_

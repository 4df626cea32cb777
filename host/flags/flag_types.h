// Kinds of flag that several commands have. A wrong value is a CLI::ValidationError.

#ifndef ZEROD_HOST_FLAGS_FLAG_TYPES_H_
#define ZEROD_HOST_FLAGS_FLAG_TYPES_H_

#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <type_traits>

#include "CLI/CLI.hpp"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "core/config/config.h"

namespace zerod {

// A flag with one value, which `take` gets.
CLI::Option* AddValue(CLI::App& app, const std::string& name, const std::string& type,
                      const std::string& help, const std::function<void(const std::string&)>& take);

// Text that is not empty.
CLI::Option* AddText(CLI::App& app, const std::string& name, std::string& target,
                     const std::string& type, const std::string& help);

// CLI11's own conversion would read 010 as octal, and let -1 wrap around.
template <typename T>
CLI::Option* AddWhole(CLI::App& app, const std::string& name, std::optional<T>& target,
                      std::type_identity_t<T> least, const std::string& help,
                      std::type_identity_t<T> most = std::numeric_limits<T>::max()) {
  return AddValue(app, name, "N", help, [&target, name, least, most](const std::string& text) {
    T value = 0;
    if (!absl::SimpleAtoi(text, &value) || value < least || value > most) {
      const std::string range = most == std::numeric_limits<T>::max()
                                    ? absl::StrCat("of at least ", least)
                                    : absl::StrCat("from ", least, " to ", most);
      throw CLI::ValidationError(name, absl::StrCat("'", text, "' is not a whole number ", range));
    }
    target = value;
  });
}

// A finite number.
double ParseNumber(const std::string& flag, const std::string& text);
CLI::Option* AddNumber(CLI::App& app, const std::string& name, std::optional<double>& target,
                       const std::string& help);

// 0 or more.
CLI::Option* AddSeconds(CLI::App& app, const std::string& name, std::optional<double>& target,
                        const std::string& help);

// --lease. `length` holds its default.
void AddLeaseFlag(CLI::App& app, absl::Duration& length);

template <typename Target>
CLI::Option* AddPrecision(CLI::App& app, const std::string& name, Target& target,
                          const std::string& help) {
  return AddValue(app, name, "fp32|bf16|fp16", help, [&target, name](const std::string& text) {
    const std::optional<Precision> precision = PrecisionFromName(text);
    if (!precision) throw CLI::ValidationError(name, "'" + text + "' is not fp32, bf16 or fp16");
    target = Precision{*precision};
  });
}

// What to tell someone for whom `app` could not parse.
std::string DescribeParseError(const CLI::App& app, const CLI::ParseError& error);

}  // namespace zerod

#endif  // ZEROD_HOST_FLAGS_FLAG_TYPES_H_

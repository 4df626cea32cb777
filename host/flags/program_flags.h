// The flags that every program has, and a list of a program's flags that another one can read.

#ifndef ZEROD_HOST_FLAGS_PROGRAM_FLAGS_H_
#define ZEROD_HOST_FLAGS_PROGRAM_FLAGS_H_

#include <string>
#include <string_view>
#include <vector>

namespace CLI {
class App;
}  // namespace CLI

namespace zerod {

// Prints a line for each flag, for ParseFlagLine(). It is not in --help.
inline constexpr char kListFlagsFlag[] = "--list-flags";

// Adds --version and kListFlagsFlag. Both end the parse as --help does.
void AddProgramFlags(CLI::App& app, std::string_view program);

// One spelling of a flag, or a positional argument.
struct FlagInfo {
  std::string name;  // "--out", "-f" or "ID".
  std::string type;  // As --help shows its value: "DIR", "fp32|bf16". Empty if it takes none.
  std::string help;
};

// Those that --help shows.
std::vector<FlagInfo> ListFlags(const CLI::App& app);
FlagInfo ParseFlagLine(std::string_view line);

}  // namespace zerod

#endif  // ZEROD_HOST_FLAGS_PROGRAM_FLAGS_H_

// Scripts with which a shell completes the commands of `zerod`, their flags and the flags' values.

#ifndef ZEROD_HOST_FLAGS_COMPLETION_H_
#define ZEROD_HOST_FLAGS_COMPLETION_H_

#include <string>
#include <vector>

#include "host/flags/program_flags.h"

namespace zerod {

struct CommandInfo {
  std::string name;
  std::string help;
  // A value is completed by its type: FILE and PATH with files, DIR and CHECKPOINT with folders,
  // and lower-case words between bars with themselves.
  std::vector<FlagInfo> flags;
};

struct CommandLineInfo {
  std::vector<FlagInfo> flags;  // In place of a command.
  std::vector<CommandInfo> commands;
};

std::string BashCompletion(const CommandLineInfo& line);
std::string ZshCompletion(const CommandLineInfo& line);
std::string FishCompletion(const CommandLineInfo& line);

}  // namespace zerod

#endif  // ZEROD_HOST_FLAGS_COMPLETION_H_

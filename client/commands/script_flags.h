// The script and its arguments, which end the command lines of `run` and `submit`.

#ifndef ZEROD_CLIENT_COMMANDS_SCRIPT_FLAGS_H_
#define ZEROD_CLIENT_COMMANDS_SCRIPT_FLAGS_H_

#include <string>
#include <vector>

#include "CLI/CLI.hpp"
#include "client/commands/remote.h"
#include "core/job_spec.h"

namespace zerod {

struct ScriptFlags {
  // All that follows the script's name is the script's.
  void AddTo(CLI::App& app) {
    app.add_option("SCRIPT", words, "A Python script, and its arguments")->type_name("");
    app.positionals_at_end();
    app.add_flag("-m,--module", is_module, "SCRIPT is a module, as for `python -m`");
    app.add_flag("--no-local-rank,--no_local_rank", no_local_rank,
                 "Give the script's argument parser no --local_rank");
  }

  // It runs in the current folder.
  ScriptSpec Spec() const {
    ScriptSpec script{words, ClusterPath("."), no_local_rank};
    if (is_module) script.args.insert(script.args.begin(), "-m");
    return script;
  }

  std::vector<std::string> words;
  bool is_module = false;
  bool no_local_rank = false;
};

}  // namespace zerod

#endif  // ZEROD_CLIENT_COMMANDS_SCRIPT_FLAGS_H_

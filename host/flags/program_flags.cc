#include "host/flags/program_flags.h"

#include "CLI/CLI.hpp"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "host/version.h"

namespace zerod {
namespace {

void AppendFlagLine(std::string* out, const FlagInfo& flag) {
  absl::StrAppend(out, flag.name, "\t", flag.type, "\t", flag.help);
}

}  // namespace

void AddProgramFlags(CLI::App& app, std::string_view program) {
  app.get_formatter()->column_width(30);
  app.get_formatter()->right_column_width(50);
  app.get_formatter()->enable_footer_formatting(false);
  app.set_version_flag("--version", VersionLine(program), "Print the version and exit");
  const auto list = [&app] {
    // CLI11 prints this error's text, and calls it a success.
    throw CLI::CallForVersion(absl::StrJoin(ListFlags(app), "\n", AppendFlagLine), 0);
  };
  app.add_flag_callback(kListFlagsFlag, list)->trigger_on_parse()->group("");
}

std::vector<FlagInfo> ListFlags(const CLI::App& app) {
  std::vector<FlagInfo> flags;
  for (const CLI::Option* option : app.get_options()) {
    if (option->get_group().empty()) continue;
    const std::string type = option->get_items_expected_max() == 0 ? "" : option->get_type_name();
    const std::string help = absl::StrReplaceAll(option->get_description(), {{"\n", " "}});
    for (const std::string& name : option->get_lnames()) flags.push_back({"--" + name, type, help});
    for (const std::string& name : option->get_snames()) flags.push_back({"-" + name, type, help});
    if (!option->nonpositional()) {
      const std::string name = option->get_name();
      flags.push_back({name, type.empty() ? name : type, help});
    }
  }
  return flags;
}

FlagInfo ParseFlagLine(std::string_view line) {
  std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits('\t', 2));
  fields.resize(3);
  return {fields[0], fields[1], fields[2]};
}

}  // namespace zerod

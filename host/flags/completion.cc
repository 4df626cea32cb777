#include "host/flags/completion.h"

#include <algorithm>
#include <string_view>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/substitute.h"

namespace zerod {
namespace {

// What a shell offers for a value.
struct Values {
  bool files = false;
  bool folders = false;
  std::string words;  // With spaces between.

  bool any() const { return files || folders || !words.empty(); }
};

Values ValuesOf(const FlagInfo& flag) {
  Values values;
  for (const std::string_view part : absl::StrSplit(flag.type, '|', absl::SkipEmpty())) {
    if (part == "FILE" || part == "PATH") {
      values.files = true;
    } else if (part == "DIR" || part == "CHECKPOINT") {
      values.folders = true;
    } else if (absl::StrContains(flag.type, '|') && absl::AsciiStrToLower(part) == part) {
      absl::StrAppend(&values.words, values.words.empty() ? "" : " ", part);
    }
  }
  return values;
}

bool IsPositional(const FlagInfo& flag) { return !flag.name.starts_with('-'); }

Values ValuesOfFirstPositional(const CommandInfo& command) {
  const auto first = std::ranges::find_if(command.flags, IsPositional);
  return first == command.flags.end() ? Values() : ValuesOf(*first);
}

std::string FlagNames(const std::vector<FlagInfo>& flags) {
  std::string names;
  for (const FlagInfo& flag : flags) {
    if (!IsPositional(flag)) absl::StrAppend(&names, names.empty() ? "" : " ", flag.name);
  }
  return names;
}

std::string BashAction(const Values& values) {
  if (values.files) return "compopt -o default";
  if (values.folders) return "compopt -o dirnames";
  return absl::StrCat("words='", values.words, "'");
}

std::string ZshQuoted(std::string_view text) {
  return absl::StrCat("'", absl::StrReplaceAll(text, {{"'", R"('\'')"}}), "'");
}

// For a field of an _arguments spec.
std::string ZshField(std::string_view text) {
  return absl::StrReplaceAll(text, {{"\\", "\\\\"}, {"[", "\\["}, {"]", "\\]"}, {":", "\\:"}});
}

std::string ZshAction(const Values& values) {
  if (values.files) return "_files";
  if (values.folders) return "_files -/";
  return values.words.empty() ? " " : absl::StrCat("(", values.words, ")");
}

std::string ZshSpecs(const std::vector<FlagInfo>& flags) {
  std::string specs;
  for (const FlagInfo& flag : flags) {
    const std::string value =
        flag.type.empty() ? ""
                          : absl::StrCat(":", ZshField(flag.type), ":", ZshAction(ValuesOf(flag)));
    const std::string spec = IsPositional(flag)
                                 ? ":" + value
                                 : absl::StrCat("*", flag.name, value.empty() ? "" : "=", "[",
                                                ZshField(flag.help), "]", value);
    absl::StrAppend(&specs, " \\\n      ", ZshQuoted(spec));
  }
  return specs;
}

std::string FishQuoted(std::string_view text) {
  return absl::StrCat("'", absl::StrReplaceAll(text, {{"\\", "\\\\"}, {"'", "\\'"}}), "'");
}

std::string FishAction(const Values& values) {
  if (values.files) return " -F";
  if (values.folders) return " -f -a '(__fish_complete_directories)'";
  return values.words.empty() ? " -f" : " -f -a " + FishQuoted(values.words);
}

std::string FishRule(std::string_view command) {
  return absl::StrCat("complete -c zerod -n '__zerod_in ", command, "'");
}

std::string FishFlags(std::string_view command, const std::vector<FlagInfo>& flags) {
  std::string rules;
  for (const FlagInfo& flag : flags) {
    if (IsPositional(flag)) continue;
    const bool is_long = flag.name.starts_with("--");
    absl::StrAppend(&rules, FishRule(command), is_long ? " -l " : " -s ",
                    flag.name.substr(is_long ? 2 : 1),
                    flag.type.empty() ? "" : " -r" + FishAction(ValuesOf(flag)), " -d ",
                    FishQuoted(flag.help), "\n");
  }
  return rules;
}

}  // namespace

std::string BashCompletion(const CommandLineInfo& line) {
  std::string names;
  std::string cases;
  for (const CommandInfo& command : line.commands) {
    absl::StrAppend(&names, command.name, " ");
    for (const FlagInfo& flag : command.flags) {
      if (IsPositional(flag) || flag.type.empty()) continue;
      absl::StrAppend(&cases, "      '", command.name, " ", flag.name, "') ",
                      BashAction(ValuesOf(flag)), " ;;\n");
    }
    std::string action = BashAction({.words = FlagNames(command.flags)});
    if (const Values values = ValuesOfFirstPositional(command); values.any()) {
      action = absl::StrCat("if [[ $word == -* ]]; then ", action, "; else ", BashAction(values),
                            "; fi");
    }
    absl::StrAppend(&cases, "      '", command.name, " '*) ", action, " ;;\n");
  }
  return absl::Substitute(R"sh(_zerod() {
  local word=$$2 previous=$$3 words=
  [[ $$previous != = ]] || previous=$${COMP_WORDS[COMP_CWORD - 2]} # --flag=value is three words.
  if ((COMP_CWORD == 1)); then
    words='$0$1'
  else
    case "$${COMP_WORDS[1]} $$previous" in
$2    esac
  fi
  mapfile -t COMPREPLY < <(compgen -W "$$words" -- "$$word")
}
complete -F _zerod zerod
)sh",
                          names, FlagNames(line.flags), cases);
}

std::string ZshCompletion(const CommandLineInfo& line) {
  std::string names;
  std::string cases;
  for (const CommandInfo& command : line.commands) {
    absl::StrAppend(&names, "    ", ZshQuoted(absl::StrCat(command.name, ":", command.help)), "\n");
    absl::StrAppend(&cases, "    ", command.name, ") _arguments", ZshSpecs(command.flags), " ;;\n");
  }
  return absl::Substitute(R"sh(#compdef zerod
_zerod() {
  local -a names=(
$0  )
  if ((CURRENT == 2)); then
    _describe command names || _arguments$1
    return
  fi
  shift words
  ((CURRENT--))
  case $$words[1] in
$2  esac
}
# The file is either loaded from fpath, to complete a word, or sourced.
if [[ $$funcstack[1] == _zerod ]]; then _zerod "$$@"; else compdef _zerod zerod; fi
)sh",
                          names, ZshSpecs(line.flags), cases);
}

std::string FishCompletion(const CommandLineInfo& line) {
  std::string script = R"sh(function __zerod_in -a name
    set -l words (commandline -opc)
    test "$words[2]" = "$name"
end
complete -c zerod -f
)sh";
  script += FishFlags("", line.flags);
  for (const CommandInfo& command : line.commands) {
    absl::StrAppend(&script, FishRule(""), " -a ", command.name, " -d ", FishQuoted(command.help),
                    "\n", FishFlags(command.name, command.flags));
    if (const Values values = ValuesOfFirstPositional(command); values.any()) {
      absl::StrAppend(&script, FishRule(command.name), FishAction(values), "\n");
    }
  }
  return script;
}

}  // namespace zerod

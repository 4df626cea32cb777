// zerod export. After Ctrl-C or SIGTERM it removes what it has written, and then ends the process
// by that signal.

#include "CLI/CLI.hpp"
#include "absl/strings/str_cat.h"
#include "client/commands/commands.h"
#include "client/terminal/console.h"
#include "host/flags/flag_types.h"
#include "models/hf/export_checkpoint.h"

namespace zerod {
namespace {

int Export(ExportOptions options, StopSignals& signals) {
  Console console;
  const StopSignals::Handler handler(signals, [] {});
  options.cancelled = [&] { return signals.received() != 0; };
  options.warn = [&](std::string_view text) { console.Note(text); };
  const absl::StatusOr<ExportedCheckpoint> exported = ExportCheckpoint(options);
  if (exported.ok()) {
    console.Line(absl::StrCat("Exported ", exported->checkpoint.string(), " (step ", exported->step,
                              ") to ", options.out.string(), " in ",
                              PrecisionName(options.precision), "."));
    if (!exported->adapter.empty()) {
      console.Line(
          absl::StrCat("The adapter is merged in, and also in ", exported->adapter.string()));
    }
    console.Line(absl::StrCat("weights_hash ", exported->weights_hash));
  } else {
    console.Note(exported.status().message());
  }
  if (signals.received() != 0) signals.Die();
  if (exported.ok()) return kExitDone;
  // A full or failing disk has one of these codes. All else is in the input.
  const absl::Status& error = exported.status();
  const bool machines =
      absl::IsResourceExhausted(error) || absl::IsUnavailable(error) || absl::IsUnknown(error);
  return machines ? kExitFailed : kExitBadInput;
}

}  // namespace

void AddExportCommand(Commands& commands) {
  auto [app, options] =
      commands.Add<ExportOptions>("export", "Turn a checkpoint into a Hugging Face folder", Export);
  app.add_option("CHECKPOINT", options.source,
                 "A checkpoint's folder, or a run's --out to use its latest checkpoint")
      ->type_name("")
      ->required();
  app.add_option("--out", options.out, "Folder to write the model to")
      ->type_name("DIR")
      ->required();
  AddPrecision(app, "--export-dtype", options.precision,
               "Precision of the exported weights (default: fp32)");
  app.add_flag("--trust-remote-code", options.trust_remote_code,
               "Run Python code that came with the model");
  app.footer("Example:\n  zerod export run --out model --export-dtype bf16");
}

}  // namespace zerod

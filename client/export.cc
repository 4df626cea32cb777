#include "client/export.h"

#include "absl/strings/str_cat.h"
#include "client/console.h"
#include "client/train.h"

namespace zerod {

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

}  // namespace zerod

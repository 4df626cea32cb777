// Between core's types and their messages. Every bit survives, a NaN's too.

#ifndef ZEROD_RPC_CONVERT_H_
#define ZEROD_RPC_CONVERT_H_

#include "absl/status/statusor.h"
#include "core/job_description.h"
#include "core/job_spec.h"
#include "core/step_rule.h"
#include "zerod/v1/records.pb.h"
#include "zerod/v1/worker.pb.h"

namespace zerod {

v1::Precision ToProto(Precision precision);
v1::Script ToProto(const ScriptSpec& script);
ScriptSpec FromProto(const v1::Script& proto);

v1::JobSpec ToProto(const JobSpec& spec);
v1::StepState ToProto(const StepState& state);
v1::StepReport ToProto(const StepReport& report);
v1::StepDecision ToProto(const StepDecision& decision);

// A value that this release does not know is an InvalidArgument error.
absl::StatusOr<Precision> FromProto(v1::Precision proto);
absl::StatusOr<JobSpec> FromProto(const v1::JobSpec& proto);
StepState FromProto(const v1::StepState& proto);
absl::StatusOr<StepReport> FromProto(const v1::StepReport& proto);
absl::StatusOr<StepDecision> FromProto(const v1::StepDecision& proto);

// Quicker than FromProto().
bool UsesTransformers(const v1::JobSpec& proto);
// As it was submitted, with any keys that this release does not know.
JobDescription DescriptionOf(const v1::JobSpec& proto);

}  // namespace zerod

#endif  // ZEROD_RPC_CONVERT_H_

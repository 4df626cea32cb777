// The descriptions here are as release 0.1 wrote them.

#include "core/job_description.h"

#include <gtest/gtest.h>

#include <string>
#include <variant>

#include "tests/support/fails_with.h"

namespace zerod {
namespace {

// The keys that every job has.
JobDescription PlainDescription() {
  return {{"model_config", "{}"},        {"model_dir", "/m"},
          {"model_fingerprint", "0394"}, {"data_fingerprint", "88f8"},
          {"export_dtype", "bf16"},      {"from_scratch", "true"},
          {"shuffle", "false"},          {"steps", "3"},
          {"row_limit", "none"},         {"threads", "4"},
          {"batch_workers", "2"},        {"fast_bf16", "true"}};
}

JobSpec PlainSpec() {
  return {.workload = BuiltInSpec{.model_dir = "/m", .model_config = "{}", .from_scratch = true},
          .config_json = "config",
          .steps = 3,
          .shuffle = false,
          .export_precision = Precision::kBf16,
          .threads = 4,
          .model_fingerprint = "0394",
          .data_fingerprint = "88f8",
          .batch_workers = 2,
          .fast_bf16 = true};
}

// `changes` are to PlainDescription().
void ExpectDescribedAs(const JobSpec& job, JobDescription changes) {
  changes.merge(PlainDescription());
  EXPECT_EQ(DescriptionOf(job), changes);
  EXPECT_EQ(DescribedJob(changes, "config").value(), job);
  EXPECT_EQ(DescribedWorkload(changes), job.workload);
}

TEST(JobDescription, ABuiltInModelKeepsItsKeysAndValues) {
  JobSpec job = PlainSpec();
  ExpectDescribedAs(job, {});
  std::get<BuiltInSpec>(job.workload).chat_template = "{{ own }}";
  job.row_limit = 20;
  job.fitting_workers = WorkerCounts::Where(4, [](int workers) { return workers != 2; });
  job.most_threads = 5;
  ExpectDescribedAs(job, {{"chat_template", "{{ own }}"},
                          {"row_limit", "20"},
                          {"fitting_workers", "1,3-"},
                          {"most_threads", "5"}});
}

TEST(JobDescription, AProgramKeepsItsKeysAndValues) {
  JobSpec job = PlainSpec();
  job.workload = ProgramSpec{.model = "net"};
  JobDescription changes = {
      {"model_config", ""}, {"model_dir", "registered:net"}, {"from_scratch", "false"}};
  ExpectDescribedAs(job, changes);
  job.workload = ProgramSpec{.model = "net", .eval_data = "held-out"};
  changes["registered_eval_data"] = "held-out";
  ExpectDescribedAs(job, changes);
}

TEST(JobDescription, UnknownKeysAreSkipped) {
  JobDescription description = PlainDescription();
  description.insert({{"static_loss_scale", "true"}, {"of_a_later_release", "\xff"}});
  EXPECT_EQ(DescribedJob(description, "config").value(), PlainSpec());
}

TEST(JobDescription, AMissingOrMalformedKeyIsNamed) {
  for (const auto& [key, text] : PlainDescription()) {
    JobDescription description = PlainDescription();
    description.erase(key);
    EXPECT_TRUE(FailsWith(DescribedJob(description, "").status(), "'" + key + "'"));
  }
  for (const std::string key : {"export_dtype", "shuffle", "steps", "row_limit", "batch_workers",
                                "fitting_workers", "most_threads"}) {
    JobDescription description = PlainDescription();
    description[key] = "some";
    EXPECT_TRUE(FailsWith(DescribedJob(description, "").status(), "'" + key + "'"));
    EXPECT_EQ(DescribedWorkload(description), PlainSpec().workload);
  }
}

}  // namespace
}  // namespace zerod

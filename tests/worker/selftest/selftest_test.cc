#include <gmock/gmock.h>

#include <csignal>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <set>
#include <string>
#include <vector>

#include "absl/time/clock.h"
#include "host/sandbox/confine.h"
#include "tests/support/paths.h"
#include "tests/support/process.h"
#include "tests/support/temp_dir.h"

namespace zerod {
namespace {

using Json = nlohmann::json;
using Names = std::set<std::string>;
using testing::AllOf;
using testing::Contains;
using testing::ContainsRegex;
using testing::HasSubstr;
using testing::IsEmpty;

// A busy machine must not look like a hang.
constexpr char kPatient[] = "--timeout=280";

Process StartWrong(const std::string& wrong, std::vector<std::string> flags) {
  flags.insert(flags.begin(), {BuiltProgram("wrong_selftest"), "--device=cpu", kPatient});
  return Process(flags, {{"WRONG", wrong}});
}

Names NamesOf(const Json& report, const std::string& outcome) {
  Names names;
  for (const Json& check : report["checks"]) {
    if (check["outcome"] == outcome) names.insert(check["name"].get<std::string>());
  }
  return names;
}

void WaitForProcesses(const Process& process, size_t count) {
  const absl::Time deadline = absl::Now() + kProcessDeadline;
  while (process.Group().size() != count) {
    ASSERT_LT(absl::Now(), deadline);
    absl::SleepFor(absl::Milliseconds(20));
  }
}

TEST(Selftest, PassesOnACpuAndLeavesNothingBehind) {
  const TempDir dir;
  Process process({BuiltProgram("zerod-selftest"), "--device", "cpu", "--json", kPatient},
                  {{"TMPDIR", dir.path()}, {"HOME", dir.path()}});
  const ProcessResult result = process.Wait();
  ASSERT_EQ(result.exit_code, 0) << result.output();
  EXPECT_THAT(process.Group(), IsEmpty());
  EXPECT_TRUE(std::filesystem::is_empty(dir.path()));

  const Json report = Json::parse(result.out);
  EXPECT_EQ(report["passed"], true);
  EXPECT_THAT(report["machine"]["build"], ContainsRegex("zerod [0-9.]+.*LibTorch 2"));
  EXPECT_THAT(report["machine"]["instruction set"], ContainsRegex("AVX|NEON|SSE"));
  EXPECT_THAT(NamesOf(report, "skipped"), IsEmpty());
  EXPECT_THAT(NamesOf(report, "passed"),
              testing::IsSupersetOf({"AddInOrder", "attention, packed and grouped", "all-to-all",
                                     "stage 3 in bf16 with offload has the bits of one rank"}));
  EXPECT_EQ(NamesOf(report, "passed").contains("entering a worker's sandbox"), KernelCanConfine());
  Names links;
  for (const Json& check : report["checks"]) {
    if (check["figures"].value("GB/s", 0.0) > 0) links.insert(check["section"].get<std::string>());
  }
  EXPECT_THAT(links, testing::ElementsAre(HasSubstr("Gloo"), HasSubstr("shared memory")));
}

TEST(GpuSelftest, Passes) {
  const ProcessResult result =
      RunProcess({BuiltProgram("zerod-selftest"), "--device=cuda", kPatient});
  if (result.exit_code == 2 && result.err.find("needs a GPU") != std::string::npos) {
    GTEST_SKIP() << result.err;
  }
  EXPECT_EQ(result.exit_code, 0) << result.output();
  EXPECT_THAT(result.out, AllOf(HasSubstr("Kernels on each GPU"), HasSubstr("NCCL")));
}

TEST(Selftest, NamesTheBrokenKernelAndNoOther) {
  const ProcessResult result = StartWrong("Rotate", {"--only=kernels"}).Wait();
  EXPECT_EQ(result.exit_code, 1);
  EXPECT_THAT(result.out, AllOf(ContainsRegex("FAILED +Rotate: fp32 .* the gradient of input 0 "),
                                HasSubstr(" 1 failed"), HasSubstr("FAILED: Rotate (")));
}

TEST(Selftest, FindsAFaultInEachKernel) {
  const auto failures = [](const std::string& wrong) {
    const ProcessResult result = StartWrong(wrong, {"--only=kernels", "--json"}).Wait();
    EXPECT_EQ(result.exit_code, 1);
    EXPECT_EQ(Json::parse(result.out)["passed"], false);
    return NamesOf(Json::parse(result.out), "failed");
  };
  EXPECT_EQ(failures("AddInOrder CrossEntropy Normalize Activate AddRows"),
            Names({"AddInOrder", "CrossEntropy", "Normalize, as LayerNorm", "Normalize, as RMSNorm",
                   "Activate, as GELU", "Activate, as gated SiLU", "AddRows"}));
  EXPECT_EQ(
      failures("AddSquares Update WidenNf4 RoundToFp8 NormalizeBackward"),
      Names({"AddSquares", "Update, as Adam", "Update, as SGD", "Update, as SGD with momentum",
             "Update, as Lion", "Update, as Adagrad", "Update, in 8 bits", "WidenNf4", "RoundToFp8",
             "Normalize, as LayerNorm", "Normalize, as RMSNorm"}));
}

TEST(Selftest, FindsBitsThatDependOnTheShards) {
  const ProcessResult result = StartWrong("Update", {"--only=training", "--json"}).Wait();
  EXPECT_EQ(result.exit_code, 1);
  const Json report = Json::parse(result.out);
  EXPECT_THAT(NamesOf(report, "failed"), Contains("stage 3 in bf16 has the bits of one rank"));
  EXPECT_THAT(NamesOf(report, "passed"), Contains("stage 3 in bf16 is close to fp32 on a CPU"));
}

TEST(Selftest, NamesAWorkerThatDies) {
  Process process = StartWrong("crash", {"--only=training"});
  const ProcessResult result = process.Wait();
  EXPECT_EQ(result.exit_code, 1);
  EXPECT_THAT(result.out, AllOf(HasSubstr("rank 1 (cpu): the process was killed by signal 9"),
                                HasSubstr("FAILED: stage 2 in bf16 is close")));
  EXPECT_THAT(process.Group(), IsEmpty());
}

TEST(Selftest, EndsACheckThatHangs) {
  Process process = StartWrong("hang", {"--only=kernels", "--timeout=2"});
  const ProcessResult result = process.Wait();
  EXPECT_EQ(result.exit_code, 1);
  // A busy machine may not get as far as the kernel.
  EXPECT_THAT(result.out, ContainsRegex("(AddInOrder|starting): no answer for 2s"));
  WaitForProcesses(process, 0);
}

TEST(Selftest, TakesItsChildrenWithItWhenKilled) {
  Process process = StartWrong("hang", {"--only=training"});
  WaitForProcesses(process, 3);
  process.Signal(SIGKILL);
  WaitForProcesses(process, 0);
}

TEST(Selftest, RefusesWrongFlagsAndAMissingGpu) {
  const auto refusal = [](const std::string& flag) {
    const ProcessResult result = RunProcess({BuiltProgram("zerod-selftest"), kPatient, flag},
                                            {{"CUDA_VISIBLE_DEVICES", ""}});
    EXPECT_EQ(result.exit_code, 2);
    EXPECT_EQ(result.out, "");
    return result.err;
  };
  EXPECT_THAT(refusal("--device=cuda"), HasSubstr("--device cuda needs a GPU: "));
  EXPECT_THAT(refusal("--device=tpu"), HasSubstr("'tpu', but must be one of auto|cpu|cuda"));
  EXPECT_THAT(refusal("--timeout"), HasSubstr("must be a whole number above 0"));
  EXPECT_THAT(refusal("--json=no"), HasSubstr("does not take '--json=no'"));
}

}  // namespace
}  // namespace zerod

#include <gtest/gtest.h>

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <random>

#include "rpc/convert.h"
#include "rpc/endpoint.h"
#include "tests/support/fails_with.h"

namespace zerod {
namespace {

template <typename T>
auto OverTheWire(const T& value) {
  decltype(ToProto(value)) received;
  EXPECT_TRUE(received.ParseFromString(ToProto(value).SerializeAsString()));
  return FromProto(received);
}

uint64_t Bits(double value) { return std::bit_cast<uint64_t>(value); }

// Any bits, and often those that a wire format is likely to lose.
double AnyDouble(std::mt19937_64& random) {
  constexpr uint64_t kOdd[] = {0, 1, 1ULL << 63, 0x7FF0000000000000, 0xFFF8000000000123};
  return std::bit_cast<double>(random() % 2 == 0 ? random() : kOdd[random() % std::size(kOdd)]);
}

int64_t AnyCount(std::mt19937_64& random) { return static_cast<int64_t>(random() >> 1); }

TEST(Wire, EveryBitOfAReportSurvives) {
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed): a test repeats.
  for (int i = 0; i < 200; ++i) {
    StepReport report{
        .step = AnyCount(random), .has_targets = i % 2 == 0, .tokens = AnyCount(random)};
    report.squared_norm.Add(std::abs(AnyDouble(random)));
    if (i % 3 != 0)
      report.fault = {.worker = i % 3 - 1, .tensor = i % 2 == 0 ? "" : "not \xff UTF-8"};
    for (int k = 0; k < i % 4; ++k) report.losses.push_back({AnyCount(random), AnyDouble(random)});
    EXPECT_EQ(SerializeReport(OverTheWire(report).value()), SerializeReport(report));
  }
}

TEST(Wire, EveryBitOfADecisionSurvives) {
  std::mt19937_64 random(2);  // NOLINT(bugprone-random-generator-seed): a test repeats.
  constexpr std::array kNumbers = {&StepDecision::loss, &StepDecision::grad_norm, &StepDecision::lr,
                                   &StepDecision::loss_scale, &StepDecision::gradient_factor};
  for (int i = 0; i < 200; ++i) {
    StepDecision sent{.action = static_cast<StepDecision::Action>(i % 4),
                      .reason = "not \xff UTF-8",
                      .tokens = AnyCount(random),
                      .next = {AnyCount(random),
                               AnyCount(random),
                               AnyCount(random),
                               {1.0 / (i + 1), i, AnyCount(random)}}};
    for (const auto number : kNumbers) sent.*number = AnyDouble(random);
    const StepDecision got = OverTheWire(sent).value();
    for (const auto number : kNumbers) EXPECT_EQ(Bits(got.*number), Bits(sent.*number));
    EXPECT_EQ(got.action, sent.action);
    EXPECT_EQ(got.reason, sent.reason);
    EXPECT_EQ(got.tokens, sent.tokens);
    EXPECT_EQ(got.next, sent.next);
  }
}

TEST(Wire, AJobSpecSurvives) {
  JobSpec spec{.workload = BuiltInSpec{"/m\xff", "{\xff}", true, "", "/t", "/e"},
               .config_json = "{}",
               .steps = 7,
               .row_limit = 0,
               .shuffle = false,
               .eval_every = 8,
               .out_dir = "/o",
               .export_precision = Precision::kFp16,
               .checkpoint_every = 5,
               .checkpoint_seconds = 0.5,
               .keep_checkpoints = 6,
               .trace_file = "/trace",
               .workers = 3,
               .min_workers = 2,
               .fitting_workers = WorkerCounts::Parse("2-"),
               .device = "cuda",
               .threads = 4,
               .most_threads = 9,
               .model_fingerprint = "m",
               .data_fingerprint = "d",
               .batch_workers = 10,
               .fast_bf16 = true};
  EXPECT_EQ(OverTheWire(spec).value(), spec);
  spec.workload = ProgramSpec{"model", "data", "held-out"};
  EXPECT_EQ(OverTheWire(spec).value(), spec);
  EXPECT_EQ(OverTheWire(JobSpec()).value(), JobSpec());
}

TEST(Wire, AClientsOwnDescriptionIsKeptAndOverridesNoField) {
  const JobDescription own = {{"experiment", "\xff"}, {"steps", "many"}, {"threads", "9"}};
  v1::JobSpec proto = ToProto(JobSpec{.steps = 7});
  *proto.mutable_description() = {own.begin(), own.end()};
  EXPECT_EQ(FromProto(proto).value(), JobSpec{.steps = 7});
  EXPECT_EQ(DescriptionOf(proto), own);
  (*proto.mutable_description())["fitting_workers"] = "3-2";
  EXPECT_TRUE(FailsWith(FromProto(proto).status(), "fitting_workers"));
}

TEST(Wire, AnActionOfALaterReleaseIsNotTakenForAnother) {
  v1::StepDecision decision;
  decision.set_action(static_cast<v1::StepAction>(7));
  EXPECT_TRUE(FailsWith(FromProto(decision).status(), "action"));
}

TEST(Endpoint, KnowsWhichAddressesAreOnLoopback) {
  EXPECT_EQ(ParseAddress("localhost:80").value().host, "127.0.0.1");
  EXPECT_EQ(ParseAddress("[::1]:65535").value().port, 65535);
  for (const char* address : {"localhost:1", "127.9.9.9:1", "[::1]:1"}) {
    EXPECT_TRUE(ParseAddress(address).value().loopback) << address;
  }
  for (const char* address : {"0.0.0.0:1", "[::]:1", "192.0.2.1:1", "127.0.0.1.invalid:1"}) {
    EXPECT_FALSE(ParseAddress(address).value().loopback) << address;
  }
  for (const char* address :
       {"", ":1", "unix:/a:1", "127.0.0.1", "127.0.0.1:", "127.0.0.1:65536"}) {
    EXPECT_TRUE(FailsWith(ParseAddress(address).status(), "HOST:PORT")) << address;
  }
}

}  // namespace
}  // namespace zerod

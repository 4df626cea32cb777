// A check of the self-test, and the lists of them.

#ifndef ZEROD_WORKER_SELFTEST_CHECK_H_
#define ZEROD_WORKER_SELFTEST_CHECK_H_

#include <ATen/core/Tensor.h>

#include <functional>
#include <string>
#include <vector>

#include "worker/selftest/report.h"
#include "zerod/world.h"

namespace zerod::selftest {

struct Check;

// What a check has found. It keeps the first fault and throws nothing, so that a rank which sees a
// wrong result stays in step with the others.
class Findings {
 public:
  // Starts the description of any later fault: "bf16, 70 x 64".
  void SetCase(const std::string& description) { case_ = description; }

  void Require(bool condition, const std::string& fault);
  // `tolerance` is a share of the largest of: the expected element, their root mean square, and 1.
  // The tensors may differ in device and type. A NaN is near nothing.
  void Near(const std::string& what, const at::Tensor& actual, const at::Tensor& expected,
            double tolerance);
  void Equal(const std::string& what, const at::Tensor& actual, const at::Tensor& expected);

  void Skip(const std::string& why);
  void Measure(const std::string& unit, double value) { result_.figures[unit] = value; }

  const CheckResult& result() const { return result_; }
  bool threw() const { return threw_; }

 private:
  friend Findings RunCheck(const Check& check);

  bool threw_ = false;
  std::string case_;
  CheckResult result_;
};

struct Check {
  std::string name;
  std::function<void(Findings&)> run;
};

// Runs it from a fixed seed. An exception is a fault too.
Findings RunCheck(const Check& check);

// Each kernel against a plain reference, which runs in doubles on the CPU. The first are those of
// engine/kernels/kernels.h, and the second the layers', with their gradients.
std::vector<Check> KernelChecks(at::Device device);
std::vector<Check> LayerChecks(at::Device device);

// These are collective.
std::vector<Check> CollectiveChecks(const World& world);
// The last ones make the process deterministic.
std::vector<Check> TrainingChecks(const World& world);

inline constexpr at::ScalarType kTypes[] = {at::kFloat, at::kBFloat16, at::kHalf};
// The error of so many roundings to `type`, on top of that of arithmetic in fp32.
double Roundings(double count, at::ScalarType type);
// fp32, bf16 or fp16.
std::string TypeName(at::ScalarType type);

}  // namespace zerod::selftest

#endif  // ZEROD_WORKER_SELFTEST_CHECK_H_

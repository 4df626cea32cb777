#include "worker/selftest/check.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include <cmath>
#include <exception>

#include "absl/strings/str_format.h"

namespace zerod::selftest {

using Outcome = CheckResult::Outcome;

void Findings::Require(bool condition, const std::string& fault) {
  if (condition || result_.outcome == Outcome::kFailed) return;
  result_.outcome = Outcome::kFailed;
  result_.detail = case_.empty() ? fault : case_ + ": " + fault;
}

void Findings::Near(const std::string& what, const at::Tensor& actual, const at::Tensor& expected,
                    double tolerance) {
  if (!actual.defined() || actual.sizes() != expected.sizes()) {
    Require(false, c10::str(what, " does not have the shape ", expected.sizes()));
    return;
  }
  const at::Tensor got = actual.detach().cpu().to(at::kDouble).flatten();
  const at::Tensor wanted = expected.detach().cpu().to(at::kDouble).flatten();
  const at::Tensor scale = wanted.abs().clamp_min_(wanted.square().mean().sqrt().clamp_min(1));
  const at::Tensor errors = (got - wanted).abs_().div_(scale).nan_to_num_(INFINITY);
  const auto wrong = (errors > tolerance).count_nonzero().item<int64_t>();
  if (wrong == 0) return;
  const auto worst = errors.argmax().item<int64_t>();
  Require(false,
          absl::StrFormat("%d of %d elements of %s are wrong; element %d is %.9g, and not %.9g",
                          wrong, got.numel(), what, worst, got[worst].item<double>(),
                          wanted[worst].item<double>()));
}

void Findings::Equal(const std::string& what, const at::Tensor& actual,
                     const at::Tensor& expected) {
  // This spares a large tensor the copies.
  const bool alike = actual.defined() && actual.options().type_equal(expected.options());
  if (!alike || !actual.equal(expected)) Near(what, actual, expected, 0);
}

void Findings::Skip(const std::string& why) {
  if (result_.outcome == Outcome::kFailed) return;
  result_.outcome = Outcome::kSkipped;
  result_.detail = why;
}

Findings RunCheck(const Check& check) {
  // Inputs are drawn on the CPU. at::manual_seed() would call the driver too.
  at::Generator generator = at::globalContext().defaultGenerator(at::kCPU);
  generator.set_current_seed(1);
  Findings findings;
  findings.result_.name = check.name;
  try {
    check.run(findings);
    return findings;
  } catch (const c10::Error& error) {
    findings.Require(false, error.what_without_backtrace());
  } catch (const std::exception& error) {
    findings.Require(false, error.what());
  }
  findings.threw_ = true;
  return findings;
}

double Roundings(double count, at::ScalarType type) {
  return 2e-5 + count * (type == at::kFloat ? 0x1p-24 : type == at::kHalf ? 0x1p-11 : 0x1p-8);
}

std::string TypeName(at::ScalarType type) {
  return type == at::kFloat ? "fp32" : type == at::kBFloat16 ? "bf16" : "fp16";
}

}  // namespace zerod::selftest

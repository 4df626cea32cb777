// What a bug report needs to say of a machine.

#ifndef ZEROD_WORKER_SELFTEST_MACHINE_H_
#define ZEROD_WORKER_SELFTEST_MACHINE_H_

#include <vector>

#include "worker/selftest/report.h"

namespace zerod::selftest {

std::vector<Fact> DescribeHost();
// It calls the driver.
std::vector<Fact> DescribeGpus();

}  // namespace zerod::selftest

#endif  // ZEROD_WORKER_SELFTEST_MACHINE_H_

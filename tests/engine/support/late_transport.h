#ifndef ZEROD_TESTS_ENGINE_SUPPORT_LATE_TRANSPORT_H_
#define ZEROD_TESTS_ENGINE_SUPPORT_LATE_TRANSPORT_H_

#include <memory>

#include "engine/comm/transport.h"

namespace zerod {

// A transport that is as late as a GPU's may be. Until Wait(), what it receives is NaN, and a write
// to anything that it sends or receives is an error.
std::unique_ptr<Transport> MakeLate(std::unique_ptr<Transport> inner);

}  // namespace zerod

#endif  // ZEROD_TESTS_ENGINE_SUPPORT_LATE_TRANSPORT_H_

// Under a sanitizer, Abseil's and Protobuf's headers change the layout of their classes and poison
// memory. Their libraries come built without one, so the headers must not learn of it.

#pragma once

#include_next <absl/base/config.h>

#undef ABSL_HAVE_ADDRESS_SANITIZER
#undef ABSL_HAVE_THREAD_SANITIZER

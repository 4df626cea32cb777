// ZeRO for any LibTorch model. docs/library.md is the guide.

#ifndef ZEROD_ZEROD_H_
#define ZEROD_ZEROD_H_

#include "zerod/checkpoint.h"
#include "zerod/construction.h"
#include "zerod/engine.h"
#include "zerod/error.h"
#include "zerod/fp8.h"
#include "zerod/layer_hooks.h"
#include "zerod/linear.h"
#include "zerod/lora.h"
#include "zerod/recompute.h"
#include "zerod/tiled_linear.h"
#include "zerod/unit.h"
#include "zerod/world.h"

#endif  // ZEROD_ZEROD_H_

#ifndef ZEROD_PYTHON_BINDING_PYTHON_OPTIMIZER_H_
#define ZEROD_PYTHON_BINDING_PYTHON_OPTIMIZER_H_

#include <memory>
#include <vector>

#include "engine/zero/optimizer.h"
#include "python/binding/binding.h"

namespace zerod::python {

// `update` is a zerod.optimizers.PieceUpdate, which runs a user's optimizer on this rank's pieces.
std::unique_ptr<Optimizer> MakePythonOptimizer(std::vector<Bucket*> buckets, Held update);

}  // namespace zerod::python

#endif  // ZEROD_PYTHON_BINDING_PYTHON_OPTIMIZER_H_

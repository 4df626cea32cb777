// The allocator of a rank's large CPU tensors.
//
// Each step frees its activations and asks for the same again. malloc would return them to the
// kernel in between, or else scatter small blocks among them and grow. This heap keeps what is
// freed, joins neighbours, and asks for huge pages. So a steady step has no page fault, and the
// gradients can take the place of the activations that backward is done with.

#ifndef ZEROD_ENGINE_DEVICE_TENSOR_HEAP_H_
#define ZEROD_ENGINE_DEVICE_TENSOR_HEAP_H_

#include <c10/core/Device.h>

namespace zerod {

// For the whole process, and for good. So it is for a program to call, and not for the library.
void InstallTensorHeap();

// Whether freeing a tensor and allocating it again costs nothing to speak of.
bool AllocatorKeepsMemory(c10::Device device);

}  // namespace zerod

#endif  // ZEROD_ENGINE_DEVICE_TENSOR_HEAP_H_

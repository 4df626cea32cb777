// A thread's mode in which filling a parameter with constants or random numbers does nothing.

#ifndef ZEROD_ENGINE_TORCH_COMPAT_SKIP_INIT_H_
#define ZEROD_ENGINE_TORCH_COMPAT_SKIP_INIT_H_

namespace zerod {

bool SkipsInit();
void SetSkipsInit(bool skips);

}  // namespace zerod

#endif  // ZEROD_ENGINE_TORCH_COMPAT_SKIP_INIT_H_

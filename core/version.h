#ifndef ZEROD_CORE_VERSION_H_
#define ZEROD_CORE_VERSION_H_

namespace zerod {

// The release's number. CMakeLists.txt reads it from here.
inline constexpr char kVersion[] = "0.2.0";

}  // namespace zerod

#endif  // ZEROD_CORE_VERSION_H_

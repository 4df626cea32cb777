// Where the checkout and the built programs are. Only paths.cc is compiled with the answers, so the
// objects of the tests are the same in every checkout, and ccache has them.

#ifndef ZEROD_TESTS_SUPPORT_PATHS_H_
#define ZEROD_TESTS_SUPPORT_PATHS_H_

#include <string>
#include <string_view>

namespace zerod {

// Both may be called before main().
std::string SourcePath(std::string_view from_root);
std::string BuiltProgram(std::string_view name);

}  // namespace zerod

#endif  // ZEROD_TESTS_SUPPORT_PATHS_H_

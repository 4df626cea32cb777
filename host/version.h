// The release's number, as every program prints it.

#ifndef ZEROD_HOST_VERSION_H_
#define ZEROD_HOST_VERSION_H_

#include <string>
#include <string_view>

namespace zerod {

// What `program --version` prints, with no newline.
std::string VersionLine(std::string_view program);

// For a program with no other flags: prints that line if --version is its one argument.
bool PrintVersionIfAsked(std::string_view program, int argc, char** argv);

}  // namespace zerod

#endif  // ZEROD_HOST_VERSION_H_

// The page's own files.

#ifndef ZEROD_SERVER_MONITOR_PAGE_FILES_H_
#define ZEROD_SERVER_MONITOR_PAGE_FILES_H_

#include <optional>
#include <string_view>

namespace zerod {

// The content of a file of server/monitor/page/, which embed.cmake puts into the program.
std::optional<std::string_view> PageFile(std::string_view name);

}  // namespace zerod

#endif  // ZEROD_SERVER_MONITOR_PAGE_FILES_H_

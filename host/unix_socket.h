// Unix sockets that have a name but no file, and so end with their process.

#ifndef ZEROD_HOST_UNIX_SOCKET_H_
#define ZEROD_HOST_UNIX_SOCKET_H_

#include <sys/socket.h>
#include <sys/un.h>

#include <cstddef>
#include <string_view>

#include "absl/time/time.h"
#include "storage/descriptor.h"

namespace zerod {

// `attach` is bind or connect.
bool AttachByName(const Descriptor& socket, std::string_view name, const auto& attach) {
  sockaddr_un address{.sun_family = AF_UNIX};
  const size_t length = name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  return attach(socket.get(), reinterpret_cast<const sockaddr*>(&address),
                static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length)) == 0;
}

// For how long the other end may take no byte, or send none. Zero: for ever.
inline void SetSocketTimeout(const Descriptor& socket, absl::Duration timeout) {
  const timeval limit = absl::ToTimeval(timeout);
  for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO})
    setsockopt(socket.get(), SOL_SOCKET, option, &limit, sizeof limit);
}

}  // namespace zerod

#endif  // ZEROD_HOST_UNIX_SOCKET_H_

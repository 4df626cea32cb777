// Finds the ranks that share this host, by trying to reach each at a Unix socket.

#ifndef ZEROD_ENGINE_COMM_NEIGHBOURS_H_
#define ZEROD_ENGINE_COMM_NEIGHBOURS_H_

#include <map>

#include "engine/comm/transport.h"
#include "storage/descriptor.h"

namespace zerod {

// The sockets carry packets, and do not block.
struct Neighbour {
  Descriptor out;     // This rank's messages, and their receipts.
  Descriptor in;      // The neighbour's.
  Descriptor memory;  // Its SharedMemory.
};

// Collective. Returns them by rank, and gives each `own_memory`. If that is negative, this rank is
// nobody's neighbour. A socket has no file, and admits only those who learnt its secret over
// `network`.
std::map<int, Neighbour> MeetNeighbours(Transport& network, int own_memory);

}  // namespace zerod

#endif  // ZEROD_ENGINE_COMM_NEIGHBOURS_H_

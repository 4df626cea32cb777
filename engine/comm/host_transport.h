// Messages between ranks on one host, through shared memory.
//
// The sender tells the receiver where in its shared memory a message lies. A thread of the
// receiver's copies it out, once, and sends a receipt. It reads the file and does not map it, so no
// page counts twice. A small message travels in the socket itself. A socket that closes is a dead
// peer.

#ifndef ZEROD_ENGINE_COMM_HOST_TRANSPORT_H_
#define ZEROD_ENGINE_COMM_HOST_TRANSPORT_H_

#include <chrono>
#include <memory>

#include "engine/comm/transport.h"

namespace zerod {

// Collective. `network` goes on serving the ranks on other hosts. `timeout` is that of one wait.
std::unique_ptr<Transport> AddSharedMemory(std::unique_ptr<Transport> network,
                                           std::chrono::milliseconds timeout);

}  // namespace zerod

#endif  // ZEROD_ENGINE_COMM_HOST_TRANSPORT_H_

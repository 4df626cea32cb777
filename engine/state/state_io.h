// How an engine's state goes out and comes in.
//
// The state is a header, which lists tensors and their slots (the value, and the optimizer's), and
// each slot's elements. Nothing in it depends on the stage or on the number of ranks. Each rank
// gives a sink the ranges that it owns, and asks a source for those that it needs.

#ifndef ZEROD_ENGINE_STATE_STATE_IO_H_
#define ZEROD_ENGINE_STATE_STATE_IO_H_

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/comm/communicator.h"
#include "engine/state/flat_array.h"
#include "storage/checkpoint/checkpoint_root.h"
#include "storage/checkpoint/header.h"

namespace zerod {

// This rank's part of the state. It views the engine's own, which may be on a GPU or a disk.
struct StateView {
  struct Range {
    std::string tensor;
    std::string slot;
    std::string dtype;
    int64_t offset = 0;  // In elements.
    FlatArray data;
  };

  CheckpointHeader header;
  std::vector<Range> ranges;  // Those of all ranks hold each element once.
};

// Takes one save.
class StateSink {
 public:
  virtual ~StateSink() = default;

  // The same on every rank, such as "the checkpoint step-3".
  virtual std::string name() const = 0;
  virtual std::string location() const = 0;

  // Whether Write() is only a copy in memory, which needs no other before it.
  virtual bool is_memory() const { return false; }

  // Collective, and before any Write().
  virtual void Open(Communicator& /*communicator*/, const CheckpointHeader& /*header*/) {}
  // On a thread of its own. Returns a record, of whatever Commit() needs to know.
  virtual absl::StatusOr<std::string> Write(int rank, std::span<const ShardPiece> pieces) = 0;
  // Rank 0 calls one of these two when every rank's Write() has returned. Only a committed state
  // may ever be loaded.
  virtual absl::Status Commit(const CheckpointHeader& header,
                              std::span<const std::string> records) = 0;
  virtual void Discard() {}
};

// A state that is complete. A read of a damaged part is DataLoss.
class StateSource {
 public:
  virtual ~StateSource() = default;

  virtual std::string location() const = 0;
  virtual const CheckpointHeader& header() const = 0;
  // Fills `out` with a slot's elements from element `offset` on, in the slot's own dtype.
  virtual absl::Status Read(const std::string& tensor, const std::string& slot, int64_t offset,
                            std::span<char> out) const = 0;
};

}  // namespace zerod

#endif  // ZEROD_ENGINE_STATE_STATE_IO_H_

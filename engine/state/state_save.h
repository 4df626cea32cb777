// Takes a view of the state to a sink, while training goes on.

#ifndef ZEROD_ENGINE_STATE_STATE_SAVE_H_
#define ZEROD_ENGINE_STATE_STATE_SAVE_H_

#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <string>

#include "engine/state/copy_room.h"
#include "engine/state/state_io.h"
#include "zerod/world.h"

namespace zerod {

// One save, from its start until it is committed. Every call is collective. Only the sink's Write()
// runs on another thread, so the communicator stays with its own.
class StateSave {
 public:
  // Copies the view to `room` and starts writing it. If the copy would be larger than
  // `max_copy_bytes`, it writes from the view and waits. `released` is set when the view's memory
  // may change again.
  StateSave(World world, StateView view, std::unique_ptr<StateSink> sink,
            std::shared_ptr<CopyRoom> room, std::optional<int64_t> max_copy_bytes,
            std::promise<void> released);
  // Says so if the save was never committed.
  ~StateSave();

  // Not collective, like the next. Readies the memory for a first save that is coming soon.
  static void Anticipate(const World& world, const StateView& view, CopyRoom& room);
  static int64_t CountBytes(const StateView& view);

  int64_t step() const { return view_.header.step_state.step; }
  // Whether every rank has finished writing.
  bool Written();
  // Waits for the writers, and returns the sink's location. Rank 0 calls `last_check` just before
  // it commits. Throws SaveError on every rank.
  std::string Commit(const std::function<void()>& last_check = nullptr);
  // In place of those two, for ranks that settle their parts themselves. Any one thread may call
  // it.
  absl::StatusOr<std::string> AwaitRecord() { return record_.get(); }

 private:
  // On the other thread. With no `room`, it writes from the engine's own memory.
  absl::StatusOr<std::string> Write(char* room, std::promise<void> released);

  World world_;  // Keeps the communicator.
  Communicator& communicator_;
  StateView view_;
  std::unique_ptr<StateSink> sink_;
  std::shared_ptr<CopyRoom> room_;
  std::future<absl::StatusOr<std::string>> record_;  // Last, so that it is joined first.
};

}  // namespace zerod

#endif  // ZEROD_ENGINE_STATE_STATE_SAVE_H_

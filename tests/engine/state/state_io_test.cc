// The state goes through any sink and source. Folders have their tests in zero/checkpoint_test.cc.

#include "engine/state/state_io.h"

#include <map>
#include <utility>

#include "engine/zero/engine_state.h"
#include "engine/zero/step_authority.h"
#include "tests/engine/support/ranks.h"
#include "tests/engine/support/training.h"

namespace zerod {
namespace {

struct KeptState : StateSource {
  std::string location() const override { return "memory"; }
  const CheckpointHeader& header() const override { return committed; }
  absl::Status Read(const std::string& tensor, const std::string& slot, int64_t offset,
                    std::span<char> out) const override {
    slots.at({tensor, slot}).copy(out.data(), out.size(), offset * sizeof(float));
    return absl::OkStatus();
  }

  CheckpointHeader committed;
  std::map<std::pair<std::string, std::string>, std::string> slots;
};

// For one rank, whose ranges are whole slots.
struct KeepingSink : StateSink {
  explicit KeepingSink(KeptState& kept) : kept(kept) {}

  std::string name() const override { return "the copy"; }
  std::string location() const override { return "memory"; }
  absl::StatusOr<std::string> Write(int, std::span<const ShardPiece> pieces) override {
    for (const ShardPiece& piece : pieces) {
      kept.slots[{piece.name, piece.slot}] = {piece.bytes.begin(), piece.bytes.end()};
    }
    return "written";
  }
  absl::Status Commit(const CheckpointHeader& header,
                      std::span<const std::string> records) override {
    EXPECT_THAT(records, testing::ElementsAre("written"));
    kept.committed = header;
    return absl::OkStatus();
  }

  KeptState& kept;
};

// Begins at `kept` if that has a state. Otherwise it saves step 2 there, behind step 3.
struct KeepingAuthority : StepAuthority {
  explicit KeepingAuthority(KeptState& kept) : kept(kept) {}

  Resumes Enlist(std::string_view) override {
    return kept.slots.empty() ? Resumes::kNothing : Resumes::kAll;
  }
  void OnCreated(EngineState& created) override {
    state = &created;
    if (kept.slots.empty()) return;
    EXPECT_EQ(state->Load(kept, {}).user_state, "mine");
  }
  StepDecision Decide(const StepReport& report) override {
    return ValueOrThrow(DecideStep(state->config(), state->step_state(), std::vector{report}));
  }
  void OnStepEnded(EngineState&) override {
    if (save) {
      EXPECT_EQ(std::exchange(save, nullptr)->Commit(), "memory");
    }
    if (state->step_state().step != 2) return;
    save = state->StartSave(std::make_unique<KeepingSink>(kept), {.user_state = "mine"});
  }

  KeptState& kept;
  EngineState* state = nullptr;
  std::unique_ptr<StateSave> save;
};

TEST(StateIo, AStateThatNeverMetAFileResumesAtAnotherStageWithTheSameBits) {
  RunOnGloo(1, [](const World& world) {
    KeptState kept;
    const auto finish = [&](int stage, int64_t first_step) {
      Engine<Model> engine(Maker<Stack>()(), world,
                           Settings{.stage = stage, .reproducible = true}.Json(),
                           {.coordinator = std::make_shared<KeepingAuthority>(kept)});
      EXPECT_EQ(engine.steps(), first_step);
      return History{.weights = Train(engine, 4 - first_step).weights};
    };
    const History undisturbed = finish(3, 0);
    ExpectSame(finish(1, 2), undisturbed, 0);
  });
}

}  // namespace
}  // namespace zerod

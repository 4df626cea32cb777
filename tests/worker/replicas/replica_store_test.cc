#include "worker/replicas/replica_store.h"

#include <gmock/gmock.h>

#include <list>
#include <random>

#include "absl/strings/str_cat.h"
#include "core/replica_plan.h"
#include "storage/files.h"
#include "tests/support/fails_with.h"
#include "worker/replicas/replica_client.h"

namespace zerod {
namespace {

using absl::StatusCode;

v1::ReplicaLease LeaseOf(const std::string& key, int64_t generation, int64_t step = 0) {
  v1::ReplicaLease lease;
  lease.set_key(key);
  lease.set_generation(generation);
  lease.set_step(step);
  return lease;
}

class ReplicaStoreTest : public testing::Test {
 protected:
  ReplicaStoreTest() { store_->Keep({LeaseOf("ours", 1), LeaseOf("theirs", 1)}); }

  ReplicaClient Client(const std::string& key) const {
    return {{store_->name(), "127.0.0.1"}, key, absl::Minutes(1)};
  }

  absl::Status Put(int64_t step, int slot, const std::string& bytes, int64_t generation = 1) const {
    const Descriptor memory = NewMemoryFile().value();
    EXPECT_TRUE(WriteToMemoryFile(memory, 0, bytes).ok());
    return Client("ours").Put({generation, step, 0}, slot, memory, std::ssize(bytes));
  }

  absl::StatusOr<std::string> Get(int64_t step, const std::string& key = "ours",
                                  int64_t offset = 0) const {
    std::string bytes(3, '\0');
    const absl::Status status = Client(key).Get({1, step, 0}, offset, bytes);
    return status.ok() ? absl::StatusOr<std::string>(bytes) : status;
  }

  // As from another host: this name has the port, but no Unix socket.
  Wire ByTcp() const {
    return Wire::Connect(store_->name() + "-far", "127.0.0.1", absl::Minutes(1)).value();
  }

  // Returns the reply's code.
  int64_t PutByTcp(int64_t step, std::string_view bytes, int64_t promised) const {
    const Wire wire = ByTcp();
    Nonce nonce{};
    ReplicaReply reply;
    EXPECT_TRUE(wire.Receive(nonce).ok());
    const Nonce proof = Proof("ours", store_->name(), nonce);
    const ReplicaRequest request{ReplicaRequest::Kind::kPut, 0, 1, step, 0, 0, promised};
    EXPECT_TRUE(
        wire.Send(absl::StrCat(AsBytes(std::span(proof)), AsBytes(std::span(&request, 1)), bytes))
            .ok());
    const int replies = promised == std::ssize(bytes) ? 2 : 1;
    for (int i = 0; i < replies; ++i)
      EXPECT_TRUE(wire.Receive(AsWritableBytes(std::span(&reply, 1))).ok());
    return reply.code;
  }

  const std::unique_ptr<ReplicaStore> store_ =
      ReplicaStore::Start(/*only_loopback=*/true, [](const std::string&) {}).value();
};

TEST_F(ReplicaStoreTest, ItKeepsTwoStepsUntilTheirLeaseEnds) {
  ASSERT_TRUE(Put(1, 0, "one").ok() && Put(2, 1, "two").ok() && Put(3, 0, "three").ok());
  EXPECT_TRUE(FailsWith(Get(1).status(), "does not have", StatusCode::kNotFound));
  EXPECT_EQ(Get(2).value(), "two");
  EXPECT_EQ(Get(3, "ours", 2).value(), "ree");
  EXPECT_FALSE(Get(3, "ours", 3).ok());

  store_->Keep({LeaseOf("ours", 1, 2), LeaseOf("ours", 2)});
  EXPECT_TRUE(FailsWith(Put(4, 1, "late"), "the generation has ended", StatusCode::kAborted));
  EXPECT_TRUE(Put(3, 1, "new", /*generation=*/2).ok());
  EXPECT_EQ(Get(2).value(), "two");
  EXPECT_FALSE(Get(3).ok());
  store_->Keep({LeaseOf("ours", 2)});
  EXPECT_FALSE(Get(2).ok());
}

TEST_F(ReplicaStoreTest, OneJobCannotReadAnothersAndStrangersShutNobodyOut) {
  ASSERT_TRUE(Put(1, 0, "one").ok());
  EXPECT_TRUE(FailsWith(Get(1, "theirs").status(), "does not have", StatusCode::kNotFound));
  EXPECT_TRUE(FailsWith(Get(1, "a guess").status(), "holds nothing for this job",
                        StatusCode::kPermissionDenied));
  std::list<Wire> idle;
  while (idle.size() < 300) idle.push_back(ByTcp());
  EXPECT_EQ(Get(1).value(), "one");
}

TEST_F(ReplicaStoreTest, AHalfReceivedShardIsNeverServed) {
  ASSERT_EQ(PutByTcp(1, "one", 3), 0);
  EXPECT_EQ(Get(1).value(), "one");
  PutByTcp(2, "tw", 3);
  while (Get(1).ok()) continue;  // Until the store has begun to replace it.
  EXPECT_FALSE(Get(2).ok());
  ASSERT_EQ(PutByTcp(3, "new", 3), 0);
  EXPECT_EQ(Get(3).value(), "new");
}

TEST(ReplicaPlan, APartnerIsOnAnotherHostIfThereIsOneAndIsNeverTheRankItself) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int round = 0; round < 500; ++round) {
    std::vector<std::string> hosts(2 + random() % 12);
    const size_t kinds = 1 + random() % 4;
    for (std::string& host : hosts) host = absl::StrCat(random() % kinds);
    const bool one_host = std::ranges::count(hosts, hosts[0]) == std::ssize(hosts);
    const std::vector<int> partners = ChoosePartners(hosts);
    for (int rank = 0; rank < std::ssize(hosts); ++rank) {
      EXPECT_NE(partners[rank], rank);
      EXPECT_EQ(hosts.at(partners[rank]) == hosts[rank], one_host);
    }
  }
  const std::vector<int64_t> bytes = {1, 10, 100};
  EXPECT_EQ(ReplicaBytesOn("a", std::vector<std::string>{"a", "a", "a"}, bytes), 222);
  EXPECT_EQ(ReplicaBytesOn("b", std::vector<std::string>{"a", "b", "c"}, bytes), 22);
}

}  // namespace
}  // namespace zerod

#ifndef ZEROD_WORKER_RANK_JOB_COORDINATOR_STORE_H_
#define ZEROD_WORKER_RANK_JOB_COORDINATOR_STORE_H_

#include <chrono>
#include <cstdint>
#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

#include "engine/check.h"
#include "worker/rank/link/coordinator_link.h"

namespace zerod {

// The coordinator's key-value store, as much of it as ranks need in order to meet. No wait times
// out: if a peer never comes, the coordinator ends the generation.
class CoordinatorStore : public c10d::Store {
 public:
  explicit CoordinatorStore(CoordinatorLink& link) : link_(link) {}

  c10::intrusive_ptr<Store> clone() override {
    return c10::make_intrusive<CoordinatorStore>(link_);
  }

  void set(const std::string& key, const std::vector<uint8_t>& value) override {
    ThrowIfError(link_.StoreSet(key, {value.begin(), value.end()}));
  }
  std::vector<uint8_t> get(const std::string& key) override {
    const std::string value = ValueOrThrow(link_.StoreGet(key));
    return {value.begin(), value.end()};
  }
  void wait(const std::vector<std::string>& keys) override {
    for (const std::string& key : keys) get(key);
  }
  void wait(const std::vector<std::string>& keys, const std::chrono::milliseconds&) override {
    wait(keys);
  }

  int64_t add(const std::string&, int64_t) override { Refuse("add"); }
  bool deleteKey(const std::string&) override { Refuse("delete"); }
  bool check(const std::vector<std::string>&) override { Refuse("check"); }
  int64_t getNumKeys() override { Refuse("count"); }

 private:
  [[noreturn]] static void Refuse(const std::string& operation) {
    throw Error("the coordinator's store cannot " + operation + " keys");
  }

  CoordinatorLink& link_;
};

}  // namespace zerod

#endif  // ZEROD_WORKER_RANK_JOB_COORDINATOR_STORE_H_

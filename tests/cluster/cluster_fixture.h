#ifndef ZEROD_TESTS_CLUSTER_CLUSTER_FIXTURE_H_
#define ZEROD_TESTS_CLUSTER_CLUSTER_FIXTURE_H_

#include <gtest/gtest.h>

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "nlohmann/json.hpp"
#include "tests/client/train_fixture.h"

namespace zerod {

// A cluster over TLS, set up and used through `zerod` alone, as docs/cluster.md does it. Failures
// throw.
class ClusterTest : public testing::Test {
 protected:
  using Words = std::vector<std::string>;
  using Json = nlohmann::json;

  ClusterTest();
  void TearDown() override;

  // Again after StopServer(), at the same address.
  void StartServer();
  void StopServer() { server_.reset(); }
  // Does not wait for it to join. Rank 0 of a fake rank's job waits at each of `holds`.
  Process& StartWorker(const std::string& name, const std::string& rank_program = "fake_rank",
                       const std::vector<int>& holds = {});
  void Release(int step) const { dir_.Write(root_ / ("release" + std::to_string(step)), ""); }

  Environment Role(const std::string& role) const;
  std::unique_ptr<Process> Start(Words words, const std::string& role = "operator") const;
  ProcessResult Try(const Words& words, const std::string& role = "operator") const;
  // These must succeed. They return the standard output.
  std::string Do(const Words& words) const;
  Json Report(Words words) const;
  // Submits the tiny model and data with `flags`, and returns the id. `out` is below the root.
  std::string Submit(const std::string& out, const Words& flags) const;
  Words JobFlags(const std::string& out, const Words& flags) const;

  // Repeats a report until it is as `wanted`.
  Json Await(const Words& words, const std::function<bool(const Json&)>& wanted) const;
  Json AwaitReason(const std::string& id, const std::string& part) const;
  void AwaitWorkers(size_t count) const;
  // What a `watch --json` printed under `key`.
  static std::vector<Json> Watched(const std::string& output, const std::string& key);

  const TempDir dir_;
  const std::filesystem::path root_ = dir_ / "shared";
  const std::filesystem::path credentials_ = dir_ / "credentials";
  std::string address_ = "127.0.0.1:0";
  std::unique_ptr<Process> server_;
  std::multimap<std::string, std::unique_ptr<Process>> workers_;
};

}  // namespace zerod

#endif  // ZEROD_TESTS_CLUSTER_CLUSTER_FIXTURE_H_

// The folder of one run: its --out, its controls, and the surroundings of its processes. Failures
// throw.

#ifndef ZEROD_TESTS_SOAK_TESTBED_H_
#define ZEROD_TESTS_SOAK_TESTBED_H_

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "host/subprocess.h"
#include "tests/soak/controls.h"
#include "tests/store/store_server.h"
#include "tests/support/process.h"

namespace zerod::soak {

using Words = std::vector<std::string>;

// Throws after kProcessDeadline, with `what` in the message.
void Await(std::string_view what, const std::function<bool()>& done);

class Testbed {
 public:
  // Creates `dir`. With the port of a StoreServer, --out is in there.
  explicit Testbed(const std::filesystem::path& dir, int store_port = 0);
  Testbed(const Testbed&) = delete;
  Testbed& operator=(const Testbed&) = delete;
  ~Testbed();

  const std::filesystem::path& dir() const { return dir_; }
  // As the job names it, and as `train` has it on disk.
  std::filesystem::path out() const;
  std::filesystem::path local_out() const;
  FlakyLink* store() const { return store_.get(); }
  std::filesystem::path model() const { return dir_ / "model"; }
  Controls& controls() const { return *controls_; }

  // Starts a program of this build with the hooks. Its output goes to NAME.log.
  std::unique_ptr<Subprocess> Start(const std::string& name, Words argv,
                                    Environment environment = {}, bool pipe_stdout = false) const;

  // Of processes, shared memory and temporary files. Call it once all should have ended.
  void RequireNoLeftovers() const;

 private:
  const std::filesystem::path dir_;
  Controls* controls_;
  std::unique_ptr<FlakyLink> store_;
};

}  // namespace zerod::soak

#endif  // ZEROD_TESTS_SOAK_TESTBED_H_

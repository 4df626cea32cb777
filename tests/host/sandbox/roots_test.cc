#include "host/sandbox/roots.h"

#include <dlfcn.h>
#include <gmock/gmock.h>
#include <link.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <thread>

#include "host/sandbox/confine.h"
#include "tests/support/temp_dir.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;
using ::testing::HasSubstr;
using enum Roots::Access;

class RootsTest : public ::testing::Test {
 protected:
  RootsTest() {
    for (const char* name : {"root/a/file", "root2/file", "shelf/file", "outside/file"}) {
      dir_.Write(name, "text");
    }
    roots_ = Roots::Of({dir_ / "root"}, {dir_ / "shelf"}).value();
  }

  void Link(const char* name, const fs::path& target) { fs::create_symlink(target, dir_ / name); }
  absl::Status Check(const char* name, Roots::Access access = kRead) {
    return roots_.Find(dir_ / name, access).status();
  }

  TempDir dir_;
  Roots roots_;
};

TEST_F(RootsTest, AllowsWhatLeadsBelowARootWhetherOrNotItExists) {
  Link("root/inner", "a");
  Link("outside/way-in", dir_ / "root");
  for (const char* name : {"root", "root/", "root/a/file", "root/new/deep", "root/a/../b",
                           "root/inner/file", "outside/way-in/a", "outside/../root/a"}) {
    EXPECT_TRUE(Check(name, kWrite).ok()) << name;
  }
}

TEST_F(RootsTest, RefusesEveryWayOut) {
  Link("root/absolute", dir_ / "outside");
  Link("root/relative", "../outside");
  Link("root/chain", "relative");
  Link("root/dangling", dir_ / "outside/new");
  for (const char* name : {"root2/file", "root/..", "root/../outside", "root/absolute/file",
                           "root/relative/new", "root/chain/file", "root/dangling",
                           "root/missing/../absolute/file", "root/absolute/../root2"}) {
    EXPECT_TRUE(absl::IsPermissionDenied(Check(name))) << name;
    EXPECT_THAT(Check(name).message(), HasSubstr(name));
  }
}

TEST_F(RootsTest, RefusesWhatIsNoPath) {
  Link("root/loop", "loop");
  EXPECT_THAT(Check("root/loop").message(), HasSubstr("loop of links"));
  EXPECT_TRUE(absl::IsInvalidArgument(roots_.Find("a/file", kRead).status()));
  const std::string cut_short = (dir_ / "outside").native() + '\0' + "/../root";
  EXPECT_TRUE(absl::IsInvalidArgument(roots_.Find(cut_short, kRead).status()));
  EXPECT_THAT(Roots::Of({dir_ / "none"}, {}).status().message(), HasSubstr("not a folder"));
}

TEST_F(RootsTest, AReadOnlyRootIsNotWritten) {
  EXPECT_TRUE(Check("shelf/file").ok());
  EXPECT_THAT(Check("shelf/file", kWrite).message(), HasSubstr("may only read"));
}

TEST_F(RootsTest, ATreeIsCheckedThroughItsLinksAndLoops) {
  Link("root/a/up", "..");
  Link("root/a/shelf", dir_ / "shelf");
  EXPECT_TRUE(roots_.CheckTree(dir_ / "root/a", kRead).ok());
  Link("shelf/secret", "../outside/file");
  EXPECT_THAT(roots_.CheckTree(dir_ / "root/a", kRead).message(),
              HasSubstr("shelf/secret leads outside"));
}

TEST_F(RootsTest, OpensOnlyRegularFilesAndCreatesNothingOutside) {
  EXPECT_TRUE(roots_.Open(dir_ / "root/logs/new/rank.log", kWrite).ok());
  EXPECT_TRUE(fs::is_regular_file(dir_ / "root/logs/new/rank.log"));
  Link("root/log", dir_ / "outside/new");
  EXPECT_FALSE(roots_.Open(dir_ / "root/log", kWrite).ok());
  EXPECT_FALSE(fs::exists(dir_ / "outside/new"));
  ASSERT_EQ(mkfifo((dir_ / "root/pipe").c_str(), 0600), 0);
  EXPECT_THAT(roots_.Open(dir_ / "root/pipe", kRead).status().message(), HasSubstr("regular"));
  EXPECT_TRUE(absl::IsNotFound(roots_.Open(dir_ / "root/none", kRead).status()));
}

TEST_F(RootsTest, TheKernelStopsWhatNoCheckSaw) {
  if (!KernelCanConfine()) GTEST_SKIP() << "this kernel has no Landlock";
  Link("root/link", dir_ / "outside/file");
  std::thread([this] {  // Only this thread is confined.
    ASSERT_TRUE(Confine(roots_).ok());
    EXPECT_FALSE(std::ifstream(dir_ / "root/link").is_open());
    EXPECT_FALSE(std::ofstream(dir_ / "outside/new").is_open());
    EXPECT_FALSE(std::ofstream(dir_ / "shelf/file").is_open());
    EXPECT_FALSE(std::ifstream("/proc/self/environ").is_open());
    EXPECT_TRUE(std::ifstream("/proc/self/status").is_open());
    EXPECT_TRUE(std::ifstream(dir_ / "shelf/file").is_open());
    EXPECT_TRUE(std::ofstream(dir_ / "root/new").is_open());
    EXPECT_EQ(std::rename((dir_ / "root/new").c_str(), (dir_ / "root/a/new").c_str()), 0);
  })
      .join();
}

// As conda lays out CUDA, whose NVRTC is loaded at its first use.
TEST_F(RootsTest, ALibraryThatIsALinkCanLoadItsNeighboursLater) {
  if (!KernelCanConfine()) GTEST_SKIP() << "this kernel has no Landlock";
  const link_map* small = nullptr;
  ASSERT_EQ(dlinfo(dlopen("libutil.so.1", RTLD_NOW), RTLD_DI_LINKMAP, static_cast<void*>(&small)),
            0);
  for (const std::string name : {"early.so", "late.so"}) {
    for (const char* folder : {"lib", "targets"}) fs::create_directory(dir_ / folder);
    fs::copy_file(small->l_name, dir_ / "targets" / name);
    fs::create_symlink(dir_ / "targets" / name, dir_ / "lib" / name);
  }
  ASSERT_NE(dlopen((dir_ / "lib/early.so").c_str(), RTLD_NOW), nullptr);
  std::thread([this] {
    ASSERT_TRUE(Confine(roots_).ok());
    EXPECT_NE(dlopen((dir_ / "lib/late.so").c_str(), RTLD_NOW), nullptr);
    EXPECT_FALSE(std::ifstream(dir_ / "outside/file").is_open());
  }).join();
}

TEST_F(RootsTest, OnlyARankOnAGpuCanDoWhatCudaAndNcclDo) {
  if (!KernelCanConfine()) GTEST_SKIP() << "this kernel has no Landlock";
  const std::string segment = "/dev/shm/zerod-roots-test-" + std::to_string(getpid());
  for (const Devices devices : {Devices::kNone, Devices::kGpus}) {
    std::thread([&] {
      ASSERT_TRUE(Confine(roots_, {}, devices).ok());
      const bool allowed = devices == Devices::kGpus;
      EXPECT_EQ(std::ofstream(segment).is_open(), allowed);
      EXPECT_EQ(unlink(segment.c_str()) == 0, allowed);
      EXPECT_EQ(std::ifstream("/proc/devices").is_open(), allowed);
      EXPECT_FALSE(std::ifstream(dir_ / "outside/file").is_open());
      std::thread([&] {  // One that did not exist when the rules were made.
        const std::string own = "/proc/self/task/" + std::to_string(gettid());
        EXPECT_EQ(std::ofstream(own + "/comm").is_open(), allowed);
        EXPECT_FALSE(std::ifstream(own + "/environ").is_open());
      })
          .join();
    }).join();
  }
}

}  // namespace
}  // namespace zerod

#include "host/leftover_files.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <filesystem>

#include "tests/support/temp_dir.h"

namespace zerod {
namespace {

TEST(LeftoverFiles, OnlyThoseThatTheProcessHadMappedAreRemoved) {
  const TempDir dir;
  dir.Write("nccl-foreign", "x");
  {
    LeftoverFiles files(getpid(), std::filesystem::canonical(dir.path()) / "nccl-");
    for (const char* name : {"nccl-own", "nccl-reused", "other"}) {
      const Descriptor file(open(dir.Write(name, "x").c_str(), O_RDONLY));
      void* mapping = mmap(nullptr, 1, PROT_READ, MAP_SHARED, file.get(), 0);
      ASSERT_NE(mapping, MAP_FAILED);
      files.Look();
      munmap(mapping, 1);
    }
    std::filesystem::rename(dir.Write("new", "y"), dir / "nccl-reused");
  }
  EXPECT_FALSE(std::filesystem::exists(dir / "nccl-own"));
  for (const char* name : {"nccl-foreign", "nccl-reused", "other"}) {
    EXPECT_TRUE(std::filesystem::exists(dir / name)) << name;
  }
}

}  // namespace
}  // namespace zerod

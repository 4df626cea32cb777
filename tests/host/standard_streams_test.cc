#include "host/standard_streams.h"

#include <gmock/gmock.h>
#include <unistd.h>

#include <string>

#include "absl/strings/str_cat.h"
#include "storage/descriptor.h"

namespace zerod {
namespace {

TEST(StandardStreams, AReaderThatComesLateGetsTheNewestTextAndIsToldOfTheRest) {
  int ends[2];
  ASSERT_EQ(pipe(ends), 0);
  const Descriptor reader(ends[0]);
  const Descriptor writer(ends[1]);
  const Descriptor errors(dup(STDERR_FILENO));
  dup2(writer.get(), STDERR_FILENO);
  for (int i = 0; i < 3000; ++i) {
    PrintWithoutWaiting(STDERR_FILENO, absl::StrCat(std::string(1000, '.'), i, "\n"));
  }
  AwaitPrinted(absl::Milliseconds(10));

  std::string text;
  char piece[4096];
  for (ssize_t size = 0;
       !text.ends_with(".2999\n") && (size = read(reader.get(), piece, sizeof piece)) > 0;) {
    text.append(piece, size);
  }
  AwaitPrinted(absl::InfiniteDuration());
  dup2(errors.get(), STDERR_FILENO);
  EXPECT_GT(text.size(), kMostUnreadBytes - 2000);
  EXPECT_LT(text.size(), 2 * kMostUnreadBytes + 2000);
  EXPECT_NE(text.find("bytes were dropped here"), std::string::npos);
  EXPECT_LT(text.find(".2998\n"), text.find(".2999\n"));
}

}  // namespace
}  // namespace zerod

#include "client/terminal/page.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>
#include <vector>

namespace zerod {
namespace {

TEST(PageTest, NothingThatATerminalActsOnIsPrintable) {
  EXPECT_EQ(Printable("\033]0;title\a\r\b\x7f"), R"(\x1b]0;title\x07\x0d\x08\x7f)");
  EXPECT_EQ(Printable(std::string("a\0b", 3)), R"(a\x00b)");
  // The one-character form of ESC [, in UTF-8 and bare; an overlong ESC; a right-to-left override.
  EXPECT_EQ(
      Printable("\xc2\x9b|\x9b|\xc0\x9b|\xe2\x80\xae"),  // NOLINT(misc-misleading-bidirectional)
      R"(\xc2\x9b|\x9b|\xc0\x9b|\xe2\x80\xae)");
  EXPECT_EQ(Printable("cut \xe6\x97"), R"(cut \xe6\x97)");
  EXPECT_EQ(Printable("naïve 日本語\t😀\n"), "naïve 日本語\t😀\n");
}

TEST(PageTest, ARowIsOneLineWithinItsWidthAndOnlyItsStylesAreCodes) {
  const Row row = {{"a\nb "}, {"日本\033", Style::kBad}};
  EXPECT_EQ(Render(row, /*colour=*/false), R"(a b 日本\x1b)");
  EXPECT_EQ(Render(row, /*colour=*/true, 7), "a b \033[31m日\033[0m");
}

TEST(PageTest, ColumnsLineUpByTheirWidthOnScreen) {
  const Page rows = {Heading({"NAME", "N"}), Row{Phrase{"日本語"}, Phrase{"100"}, Phrase{"note"}},
                     Row{Phrase{""}, Phrase{"7"}, Phrase{""}}};
  std::vector<std::string> lines;
  for (const Row& row : Tabulate(rows, "lrl")) lines.push_back(Render(row, /*colour=*/false));
  EXPECT_THAT(lines, testing::ElementsAre("NAME      N", "日本語  100  note", "          7"));
}

TEST(PageTest, FiguresRoundIntoTheNextUnit) {
  EXPECT_EQ(ShortBytes(1023), "1023 B");
  EXPECT_EQ(ShortBytes((1 << 20) - 1), "1.0 MiB");
  EXPECT_EQ(Clock(3599.6), "1:00:00");
  EXPECT_EQ(Bar(9, 10, 5), "[####.]");
  EXPECT_EQ(Bar(3, 0, 2), "[..]");
}

TEST(PageTest, ANarrowTableCutsItsNamesAndWrapsItsNotes) {
  const Page rows = {Row{Phrase{"a-very-long-name-indeed"}, Phrase{"100"},
                         Phrase{"it waits for two more workers"}},
                     Row{Phrase{"b"}, Phrase{"7"}, Phrase{""}}};
  std::vector<std::string> lines;
  for (const Row& row : Tabulate(rows, "lrl", 20)) lines.push_back(Render(row, /*colour=*/false));
  EXPECT_THAT(lines, testing::ElementsAre("a-very-long-na…  100", "    it waits for",
                                          "    two more workers", "b                  7"));
}

}  // namespace
}  // namespace zerod

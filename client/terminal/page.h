// Styled lines and tables. Their text may come from anywhere: only Render() makes escape codes.

#ifndef ZEROD_CLIENT_TERMINAL_PAGE_H_
#define ZEROD_CLIENT_TERMINAL_PAGE_H_

#include <cstdint>
#include <limits>
#include <string>
#include <string_view>
#include <vector>

namespace zerod {

// `text` with \xNN for each byte that a terminal might act on: control characters but for a tab and
// a newline, marks that reorder text, and whatever is not UTF-8.
std::string Printable(std::string_view text);

enum class Style { kPlain, kBold, kDim, kGood, kWarning, kBad };

struct Phrase {
  std::string text;
  Style style = Style::kPlain;
};
using Row = std::vector<Phrase>;
using Page = std::vector<Row>;

// One printable line, with no newline, of at most `width` columns.
std::string Render(const Row& row, bool colour, int width = std::numeric_limits<int>::max());

// Each phrase of `rows` is a cell. `alignment` has a letter a column: l or r. To fit in `width`,
// long cells of l columns are cut, but for the last column: that goes on lines of its own, whole.
Page Tabulate(const Page& rows, std::string_view alignment,
              int width = std::numeric_limits<int>::max());
// A table's first row.
Row Heading(const std::vector<std::string>& titles);

// "4:05", "1:04:05".
std::string Clock(double seconds);
// "12 s", "5 min", "3 h", "2 d".
std::string RoughTime(double seconds);
// "512 B", "1.5 GiB".
std::string ShortBytes(int64_t bytes);
// "[###.......]", with `length` marks.
std::string Bar(int64_t done, int64_t total, int length);

}  // namespace zerod

#endif  // ZEROD_CLIENT_TERMINAL_PAGE_H_

#include "client/terminal/page.h"

#include <utf8proc.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace zerod {
namespace {

struct Character {
  std::string_view bytes;
  int32_t code = -1;  // If `bytes` is one byte that begins no character.
};

Character TakeCharacter(std::string_view& text) {
  Character next;
  const auto size = utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(text.data()),
                                     std::ssize(text), &next.code);
  if (size <= 0) next.code = -1;
  next.bytes = text.substr(0, size > 0 ? size : 1);
  text.remove_prefix(next.bytes.size());
  return next;
}

bool IsHarmless(int32_t code) {
  if (code < 0x20) return code == '\n' || code == '\t';
  const auto within = [code](int32_t first, int32_t last) { return code >= first && code <= last; };
  return !within(0x7f, 0x9f) && !within(0x2028, 0x202e) && !within(0x2066, 0x2069);
}

// Cuts `text` to one printable line of at most `width` columns, and returns its columns.
int Fit(std::string& text, int width) {
  std::ranges::replace_if(text, [](char c) { return c == '\n' || c == '\t'; }, ' ');
  text = Printable(text);
  int columns = 0;
  for (std::string_view rest = text; !rest.empty();) {
    const size_t before = text.size() - rest.size();
    const int more = utf8proc_charwidth(TakeCharacter(rest).code);
    if (more > width - columns) {
      text.resize(before);
      break;
    }
    columns += more;
  }
  return columns;
}

int Columns(std::string text) { return Fit(text, std::numeric_limits<int>::max()); }

std::vector<int> ColumnWidths(const Page& rows, std::string_view alignment, int width) {
  constexpr int kNarrowest = 6;
  std::vector<int> widths(alignment.size());
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i)
      widths[i] = std::max(widths.at(i), Columns(row[i].text));
  }
  const auto with_gap = [](int sum, int next) { return sum + next + 2; };
  for (int over = std::accumulate(widths.begin(), widths.end() - 1, -2, with_gap); over > width;
       --over) {
    int* widest = nullptr;
    for (size_t i = 0; i + 1 < widths.size(); ++i) {
      if (alignment[i] == 'l' && widths[i] > (widest != nullptr ? *widest : kNarrowest))
        widest = &widths[i];
    }
    if (widest == nullptr) break;
    --*widest;
  }
  return widths;
}

// Indented, and broken at spaces where it has any.
void AddWrapped(Phrase phrase, int width, Page& page) {
  constexpr int kIndent = 4;
  Fit(phrase.text, std::numeric_limits<int>::max());
  while (!phrase.text.empty()) {
    std::string part = phrase.text;
    Fit(part, std::max(width - kIndent, 2));
    if (const size_t space = part.rfind(' ');
        part.size() < phrase.text.size() && space != std::string::npos) {
      part.resize(space + 1);
    }
    phrase.text.erase(0, part.size());
    if (part.ends_with(' ')) part.pop_back();
    page.push_back({{std::string(kIndent, ' ')}, {std::move(part), phrase.style}});
  }
}

std::string_view Code(Style style) {
  constexpr std::string_view kCodes[] = {"0", "1", "2", "32", "33", "31"};
  return kCodes[static_cast<int>(style)];
}

}  // namespace

std::string Printable(std::string_view text) {
  std::string safe;
  while (!text.empty()) {
    const Character next = TakeCharacter(text);
    if (IsHarmless(next.code)) {
      safe += next.bytes;
      continue;
    }
    for (const unsigned char byte : next.bytes) absl::StrAppendFormat(&safe, "\\x%02x", byte);
  }
  return safe;
}

std::string Render(const Row& row, bool colour, int width) {
  std::string line;
  for (Phrase phrase : row) {
    width -= Fit(phrase.text, width);
    if (colour && phrase.style != Style::kPlain && !phrase.text.empty()) {
      absl::StrAppend(&line, "\033[", Code(phrase.style), "m", phrase.text, "\033[0m");
    } else {
      line += phrase.text;
    }
  }
  return line;
}

Page Tabulate(const Page& rows, std::string_view alignment, int width) {
  const std::vector<int> widths = ColumnWidths(rows, alignment, width);
  Page page;
  for (Row row : rows) {
    Row line;
    Phrase below;
    int gap = 0;  // Spaces come only before text, so that no line ends in any.
    for (size_t i = 0, column = 0; i < row.size();
         column += widths[i] + (widths[i] > 0 ? 2 : 0), ++i) {
      std::string& text = row[i].text;
      if (i + 1 == widths.size() && std::cmp_greater(column + Columns(text), width)) {
        below = row[i];
        break;
      }
      if (Columns(text) > widths[i]) {
        Fit(text, widths[i] - 1);
        text += "…";
      }
      const int room = widths[i] - Columns(text);
      if (alignment[i] == 'r') gap += room;
      if (!text.empty()) {
        line.push_back({std::string(std::exchange(gap, 0), ' ')});
        line.push_back(row[i]);
      }
      if (widths[i] > 0) gap += (alignment[i] == 'r' ? 0 : room) + 2;
    }
    page.push_back(std::move(line));
    AddWrapped(std::move(below), width, page);
  }
  return page;
}

Row Heading(const std::vector<std::string>& titles) {
  Row row;
  for (const std::string& title : titles) row.push_back({title, Style::kDim});
  return row;
}

std::string Clock(double seconds) {
  const int64_t whole = std::llround(std::clamp(seconds, 0.0, 1e9));
  return whole < 3600 ? absl::StrFormat("%d:%02d", whole / 60, whole % 60)
                      : absl::StrFormat("%d:%02d:%02d", whole / 3600, whole / 60 % 60, whole % 60);
}

std::string RoughTime(double seconds) {
  if (seconds < 100) return absl::StrFormat("%.0f s", std::max(seconds, 0.0));
  if (seconds < 100 * 60) return absl::StrFormat("%.0f min", seconds / 60);
  if (seconds < 48 * 3600) return absl::StrFormat("%.0f h", seconds / 3600);
  return absl::StrFormat("%.0f d", seconds / 86400);
}

std::string ShortBytes(int64_t bytes) {
  if (bytes < 1024) return absl::StrCat(bytes, " B");
  double scaled = static_cast<double>(bytes) / 1024;
  std::string_view units = "KMGT";
  while (scaled >= 1023.95 && units.size() > 1) {
    scaled /= 1024;
    units.remove_prefix(1);
  }
  return absl::StrFormat("%.1f %ciB", scaled, units[0]);
}

std::string Bar(int64_t done, int64_t total, int length) {
  const double share = total > 0 ? static_cast<double>(done) / static_cast<double>(total) : 0;
  const int filled = static_cast<int>(std::clamp(share, 0.0, 1.0) * length);
  return absl::StrCat("[", std::string(filled, '#'), std::string(length - filled, '.'), "]");
}

}  // namespace zerod

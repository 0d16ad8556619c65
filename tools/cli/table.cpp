#include "tools/cli/table.hpp"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <clocale>
#include <cstdlib>
#include <cwchar>

#include "util/setting.hpp"

namespace ctxbroker::cli {
namespace {

constexpr std::size_t kGap = 2;
constexpr std::size_t kLeastForLast = 16;

struct Extent {
  std::size_t bytes = 0;
  std::size_t cells = 0;
};

/// The longest start of `text` that takes at most `room` cells of a terminal.
Extent measure(std::string_view text, std::size_t room = Screen::kEndless) {
  static const locale_t utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
  const locale_t before = uselocale(utf8);
  Extent extent;
  while (extent.bytes < text.size()) {
    std::size_t end = extent.bytes + 1;
    while (end < text.size() && (text[end] & 0xc0) == 0x80) ++end;
    wchar_t character = L'?';
    std::mbstate_t state{};
    std::mbrtowc(&character, &text[extent.bytes], end - extent.bytes, &state);
    const auto cells = static_cast<std::size_t>(std::abs(wcwidth(character)));  // -1 if unknown.
    if (extent.cells + cells > room) break;
    extent = {end, extent.cells + cells};
  }
  uselocale(before);
  return extent;
}

/// The cells that each column takes, or 0 for one that has to go.
std::vector<std::size_t> choose_widths(const std::vector<Column>& columns,
                                       const std::vector<Lines>& rows, std::size_t room) {
  std::vector<std::size_t> widths;
  for (const Column& column : columns) {
    std::size_t widest = column.heading.size();
    for (const Lines& row : rows) widest = std::max(widest, measure(row[widths.size()]).cells);
    widths.push_back(widest);
  }
  widths.back() = std::min(widths.back(), kLeastForLast);
  for (;;) {
    std::size_t needed = 0;
    std::size_t next = 0;
    int most = 0;
    for (std::size_t index = 0; index < columns.size(); ++index) {
      if (widths[index] == 0) continue;
      needed += widths[index] + kGap;
      if (columns[index].expendable > most) most = columns[next = index].expendable;
    }
    if (needed - kGap <= room || most == 0) return widths;
    widths[next] = 0;
  }
}

std::string line_of(const std::vector<Column>& columns, const std::vector<std::size_t>& widths,
                    const Lines& row) {
  std::string line;
  for (std::size_t index = 0; index < columns.size(); ++index) {
    if (widths[index] == 0) continue;
    const std::string cell = row[index].empty() ? "-" : row[index];
    if (index + 1 == columns.size()) return line + cell;
    const std::string padding(widths[index] - measure(cell).cells, ' ');
    line += columns[index].numeric ? padding + cell : cell + padding;
    line.append(kGap, ' ');
  }
  return line;
}

}  // namespace

Screen measure_screen() {
  Screen screen;
  if (winsize size{}; ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col != 0) {
    screen.width = size.ws_col;
    if (size.ws_row != 0) screen.height = size.ws_row;
  }
  const std::string_view text = util::setting("COLUMNS");
  std::size_t chosen = 0;
  std::from_chars(text.begin(), text.end(), chosen);
  if (chosen != 0) screen.width = chosen;
  return screen;
}

std::string clip(std::string_view text, std::size_t width) {
  if (measure(text, width).bytes == text.size()) return std::string(text);
  const std::string dots(std::min<std::size_t>(width, 3), '.');
  return std::string(text.substr(0, measure(text, width - dots.size()).bytes)) + dots;
}

Lines lay_out(const std::vector<Column>& columns, const std::vector<Lines>& rows,
              std::size_t width) {
  const std::vector<std::size_t> widths = choose_widths(columns, rows, width);
  Lines headings;
  std::string hidden;
  for (const Column& column : columns) {
    if (widths[headings.size()] == 0 && column.caption.empty()) hidden += ' ' + column.heading;
    headings.push_back(column.heading);
  }
  Lines lines{clip(line_of(columns, widths, headings), width)};
  for (const Lines& row : rows) {
    lines.push_back(clip(line_of(columns, widths, row), width));
    for (std::size_t index = 0; index < columns.size(); ++index) {
      if (widths[index] != 0 || columns[index].caption.empty() || row[index].empty()) continue;
      lines.push_back(std::string(widths[0] + kGap, ' ') + columns[index].caption + row[index]);
    }
  }
  if (!hidden.empty()) lines.push_back("A wider terminal also shows:" + hidden);
  return lines;
}

}  // namespace ctxbroker::cli

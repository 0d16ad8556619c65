// Columns of text that fit a terminal. All text must be util::printable().
#pragma once

#include <cstddef>
#include <limits>
#include <string>
#include <string_view>
#include <vector>

namespace ctxbroker::cli {

using Lines = std::vector<std::string>;

struct Screen {
  static constexpr std::size_t kEndless = std::numeric_limits<std::size_t>::max();

  std::size_t width = kEndless;
  std::size_t height = kEndless;
};

/// The size of the terminal on stdout, if it is one. $COLUMNS overrides the width.
[[nodiscard]] Screen measure_screen();

/// `text`, or as much of it as fits in `width` cells with "..." after it.
[[nodiscard]] std::string clip(std::string_view text, std::size_t width);

struct Column {
  std::string heading;
  bool numeric = false;  ///< Aligned to the right.
  /// Where room is short, the columns with the highest number go first. Those with 0 stay.
  int expendable = 0;
  /// If not empty, the column's cells outlive it, each after these words on a line below its row.
  std::string caption;
};

/// The headings and the rows, in which an empty cell shows as "-". The last column is clipped to
/// `width`, and a last line names the columns that had to go.
[[nodiscard]] Lines lay_out(const std::vector<Column>& columns, const std::vector<Lines>& rows,
                            std::size_t width);

}  // namespace ctxbroker::cli

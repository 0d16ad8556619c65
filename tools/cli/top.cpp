#include "tools/cli/top.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <thread>

#include "tools/cli/report_json.hpp"
#include "tools/cli/report_text.hpp"
#include "util/setting.hpp"

namespace ctxbroker::cli {
namespace {

constexpr const char* kHome = "\x1b[H";
constexpr const char* kEraseToRight = "\x1b[K";
constexpr const char* kEraseBelow = "\x1b[J";

bool can_redraw() { return isatty(STDOUT_FILENO) != 0 && util::setting("TERM", "dumb") != "dumb"; }

/// Draws over the last frame, as clearing the screen first would flicker.
std::string redrawn_frame(const Survey& survey, const Rates& rates) {
  // Writing in the last column would wrap, and in the last line scroll.
  const Screen screen = measure_screen();
  const std::size_t width = std::max<std::size_t>(screen.width, 2) - 1;
  const std::size_t height = std::max<std::size_t>(screen.height, 2) - 1;
  Lines lines = frame_text(survey, rates, width);
  if (const std::size_t all = lines.size(); all > height) {
    lines.resize(height);
    lines.back() = counted(all - height + 1, "more line") + "; `ctxbroker ps` shows all";
  }
  std::string frame = kHome;
  for (const std::string& line : lines) frame += clip(line, width) + kEraseToRight + '\n';
  return frame + kEraseBelow;
}

std::string plain_frame(const Survey& survey, const Rates& rates, bool first) {
  std::string frame = first ? "" : "\n";
  for (const std::string& line : frame_text(survey, rates, measure_screen().width)) {
    frame += line + '\n';
  }
  return frame;
}

}  // namespace

int watch_clients(const Filter& filter, const TopOptions& options) {
  const std::uint64_t frames = options.frames.value_or(isatty(STDOUT_FILENO) != 0 ? 0 : 1);
  Survey before;
  for (std::uint64_t number = 1;; ++number) {
    Survey now = take_survey(filter);
    const Rates rates = launch_rates(before, now);
    const std::string frame = options.json   ? frame_json(now, rates) + '\n'
                              : can_redraw() ? redrawn_frame(now, rates)
                                             : plain_frame(now, rates, number == 1);
    if (std::fputs(frame.c_str(), stdout) < 0 || std::fflush(stdout) != 0) {
      throw std::runtime_error("cannot write to standard output");
    }
    if (number == frames) return 0;
    before = std::move(now);
    std::this_thread::sleep_for(options.interval);
  }
}

}  // namespace ctxbroker::cli

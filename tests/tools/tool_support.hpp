// What the tests of the command-line tools share.
#pragma once

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>
#include <vector>

#include "tests/support/sandbox.hpp"

namespace ctxbroker::test {

using Words = std::vector<std::string>;

inline constexpr std::string_view kProse =
    "A process that wants to use a GPU must first build a context, and a context is not small. It "
    "holds the stacks of every thread that the device can run, the code of every library, and the "
    "tables that map addresses to memory. When many small workers share one card, they spend more "
    "on their contexts than on their models, and they take turns instead of running side by side.\n"
    "The broker changes that. It keeps the only context, and the workers write their wishes into a "
    "ring of shared memory: copy these bytes, launch that kernel, tell me when you are done. None "
    "of them ever talks to the driver. If one of them dies, the broker waits for its work to end, "
    "takes its memory back, and goes on serving the others as if nothing had happened.\n";

/// Returns the path.
inline std::string write_file(const std::filesystem::path& path, std::string_view bytes) {
  std::ofstream(path, std::ios::binary) << bytes;
  return path;
}

/// The command line of a built tool.
inline Words tool(const std::string& name, Words arguments) {
  arguments.insert(arguments.begin(), built("bin/" + name));
  return arguments;
}

/// Whether the tool failed with one line on stderr that contains `text`.
inline testing::AssertionResult failed_with(const Outcome& outcome, const std::string& text) {
  if (outcome.status != 0 && std::ranges::count(outcome.err, '\n') == 1 &&
      outcome.err.find(text) != std::string::npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "wanted one line with \"" << text << "\", but got status "
                                     << outcome.status << " and:\n"
                                     << outcome.err;
}

}  // namespace ctxbroker::test

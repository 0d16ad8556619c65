#include "tools/common/run_tool.hpp"

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <stdexcept>

#include "tools/common/worker_group.hpp"
#include "util/printable.hpp"

namespace ctxbroker::tools {
namespace {

void report(const std::exception& error) {
  std::fflush(stdout);
  std::fprintf(stderr, "%s: %s\n", program_invocation_short_name,
               util::printable(error.what()).c_str());
}

}  // namespace

int run_tool(const std::function<void()>& body) noexcept {
  try {
    body();
    if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) {
      throw std::runtime_error("cannot write to standard output");
    }
    return 0;
  } catch (const Interrupted& interrupted) {
    report(interrupted);
    std::signal(interrupted.signal(), SIG_DFL);
    std::raise(interrupted.signal());
    return 128 + interrupted.signal();
  } catch (const std::invalid_argument& error) {
    report(error);
    return 2;
  } catch (const std::exception& error) {
    report(error);
    return 1;
  }
}

}  // namespace ctxbroker::tools

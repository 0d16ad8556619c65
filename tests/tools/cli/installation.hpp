#pragma once

#include <filesystem>
#include <string>

#include "tests/support/sandbox.hpp"
#include "tests/tools/tool_support.hpp"

namespace ctxbroker::test {

/// A Sandbox on the host driver, with a copy of ctxbroker whose drop-in libraries are stand-ins.
class Installation : public Sandbox {
 protected:
  Installation();

  /// Moves the copy to the folder `name`.
  void move_to(const std::string& name);
  /// Adds a stand-in with this file name. At first there is only libcuda.so.1.
  void add_drop_in(const std::string& name) const;

  [[nodiscard]] std::string program() const { return root_ / "bin/ctxbroker"; }
  [[nodiscard]] std::string drop_ins() const { return root_ / "lib/ctxbroker"; }
  /// The command line of `ctxbroker ARGUMENTS`.
  [[nodiscard]] Words ctxbroker(Words arguments) const;
  /// The command line of `ctxbroker run -- sh -c SCRIPT`, in which $0 is ctxbroker.
  [[nodiscard]] Words run_script(const std::string& script) const;

 private:
  std::filesystem::path root_ = folder() / "installed";
};

}  // namespace ctxbroker::test

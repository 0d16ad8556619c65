// Real child processes for tests.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace ctxbroker::test {

/// The longest that a test waits for something that should happen. Not a speed target.
inline constexpr std::chrono::seconds kPatience{120};

/// A sanitizer replaces the heap, and keeps freed memory for a while.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
inline constexpr bool kSanitized = true;
#else
inline constexpr bool kSanitized = false;
#endif

/// Polls `condition` until it holds. Returns false if it did not within kPatience.
[[nodiscard]] bool eventually(const std::function<bool()>& condition);

/// `relative` in the build tree, such as "bin/ctxbrokerd".
[[nodiscard]] std::filesystem::path built(const std::string& relative);

/// False once the process has exited, whether or not its parent has noticed.
[[nodiscard]] bool alive(pid_t pid);

struct Outcome {
  int status = 0;  ///< The exit status, or 128 plus the signal.
  std::string out;
  std::string err;
};

/// A child with captured output. It is killed if it still runs when this is destroyed.
class Process {
 public:
  /// Runs a program. `environment` holds NAME=VALUE entries to add.
  explicit Process(const std::vector<std::string>& command,
                   const std::vector<std::string>& environment = {});
  /// Forks and runs `body`. The status is 1 if it throws or fails an expectation, else 0.
  [[nodiscard]] static Process fork(const std::function<void()>& body);

  Process(Process&& from) noexcept;
  Process& operator=(Process&&) = delete;
  ~Process();

  [[nodiscard]] pid_t pid() const { return pid_; }
  void signal(int number) const;
  /// What it has printed so far.
  [[nodiscard]] std::string out() const;
  [[nodiscard]] std::string err() const;
  /// Kills the child, and fails the test, if it outlasts kPatience.
  Outcome wait();

 private:
  Process() = default;
  /// Forks, and returns true in the child.
  bool start();

  pid_t pid_ = -1;
  int out_ = -1;
  int err_ = -1;
  std::optional<int> status_;
};

[[nodiscard]] Outcome run(const std::vector<std::string>& command,
                          const std::vector<std::string>& environment = {});

/// Runs body(0) to body(count - 1) in forked children, and expects each to succeed.
void in_processes(int count, const std::function<void(int)>& body);

}  // namespace ctxbroker::test

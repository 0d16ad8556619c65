// A forked child that a test talks to.
#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <span>

#include "tests/support/process.hpp"

namespace ctxbroker::test {

/// One end of a line between two processes. Its calls throw once the other end is gone.
class Line {
 public:
  explicit Line(int fd) : fd_(fd) {}
  Line(const Line&) = delete;
  Line& operator=(const Line&) = delete;
  ~Line();

  template <class T>
  void send(const T& value) const {
    send_bytes(std::as_bytes(std::span(&value, 1)));
  }
  template <class T>
  [[nodiscard]] T receive() const {
    T value{};
    receive_bytes(std::as_writable_bytes(std::span(&value, 1)));
    return value;
  }
  void notify() const { send(true); }
  void await() const { (void)receive<bool>(); }

  /// Gives the other end a descriptor of its own for the same file.
  void send_descriptor(int descriptor) const;
  [[nodiscard]] int receive_descriptor() const;

 private:
  void send_bytes(std::span<const std::byte> bytes) const;
  void receive_bytes(std::span<std::byte> bytes) const;
  [[nodiscard]] bool readable() const;

  int fd_;
};

/// A forked child, and the line to it.
class Peer : public Line {
 public:
  explicit Peer(const std::function<void(const Line&)>& body);
  /// Shows the child's output unless the test got as far as finish() or kill().
  ~Peer();

  /// Waits for the child, and expects it to succeed.
  void finish();
  /// Expects the child to be running, and ends it with SIGKILL.
  void kill();

 private:
  Peer(const std::function<void(const Line&)>& body, std::array<int, 2> ends);

  Process process_;
  bool ended_ = false;
};

}  // namespace ctxbroker::test

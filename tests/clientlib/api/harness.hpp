// What the tests of the public API share. It uses that API alone.
#pragma once

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <type_traits>
#include <vector>

#include "tests/support/peer.hpp"
#include "tests/support/sandbox.hpp"

/// Expects the statement to throw an Error with this code.
#define EXPECT_ERROR(code, ...) \
  EXPECT_TRUE(                  \
      ::ctxbroker::test::throws(::ctxbroker::ErrorCode::code, "", [&] { (void)(__VA_ARGS__); }))

namespace ctxbroker::test {

inline constexpr std::size_t kKiB = 1024;
inline constexpr std::size_t kMiB = 1024 * kKiB;

using Bytes = std::vector<std::byte>;
using Words = std::vector<std::uint32_t>;

[[nodiscard]] Bytes random_bytes(std::size_t size, std::uint64_t seed);

/// Names the first difference, where EXPECT_EQ would print the first 32 bytes.
[[nodiscard]] testing::AssertionResult same(std::span<const std::byte> actual,
                                            std::span<const std::byte> expected);

/// Waits for `stream`, and says whether every 32-bit word of `memory` is `value`.
[[nodiscard]] testing::AssertionResult holds(Stream& stream, DeviceSpan memory,
                                             std::uint32_t value);

/// `count` words that are `value` once `stream` gets there.
[[nodiscard]] Tensor filled(const Session& session, Stream& stream, std::size_t count,
                            std::uint32_t value);

/// Runs body(0) to body(count - 1) at once. An exception fails the test.
void in_threads(int count, const std::function<void(int)>& body);

/// A session with the kernels of test_kernels.cu. It is past the first-time steps that wait for
/// running kernels, so make it before blocking any stream of the broker.
struct Client {
  explicit Client(const SessionOptions& options);

  [[nodiscard]] Tensor filled(std::size_t count, std::uint32_t value) const;
  /// Queues `word = word * 3 + add` for each word of `memory`.
  void triple_and_add(Stream& on, DeviceSpan memory, std::uint32_t add) const;
  /// Keeps `on` busy for long enough that work which fails to wait for it overtakes it.
  void dawdle(Stream& on) const;

  Session session;
  Stream& stream;
  Module module;
  Kernel triple_and_add_kernel;
  Kernel dawdle_kernel;
  Kernel gate_kernel;
};

struct Rank {
  Stream stream;
  std::optional<Communicator> communicator;

  Communicator* operator->() { return &communicator.value(); }
};

/// All the ranks of a new communicator. Collectives do not block, so one thread can drive them.
[[nodiscard]] std::vector<Rank> make_ranks(const Session& session, int size);

/// Keeps the later work of a stream from running until lift().
class Roadblock {
 public:
  enum class Kind {
    kKernel,      ///< A running kernel: later work waits on the device.
    kCollective,  ///< A receive with no send: later work waits in the broker.
  };
  static constexpr std::array kKinds = {Kind::kKernel, Kind::kCollective};

  Roadblock(const Client& client, Stream& stream, Kind kind);
  Roadblock(const Roadblock&) = delete;
  Roadblock& operator=(const Roadblock&) = delete;
  ~Roadblock();

  /// Fails the test if the kernel has given up, which means that something waited for it.
  void lift();

 private:
  PinnedBuffer flags_;
  Tensor token_;
  std::vector<Rank> ranks_;
  bool lifted_ = false;
};

std::ostream& operator<<(std::ostream& out, Roadblock::Kind kind);

/// Waits until the broker has `count` sessions: it has then cleaned up after the others.
[[nodiscard]] bool sessions_become(const Session& session, std::size_t count);
[[nodiscard]] bool broker_memory_becomes(const Session& session, std::size_t bytes);

}  // namespace ctxbroker::test

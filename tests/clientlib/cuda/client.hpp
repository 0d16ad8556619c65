// What the tests of the driver API share. cuInit holds for the life of a process, so the test
// process never calls it: each client is a forked child.
#pragma once

#include <cuda.h>

#include <atomic>
#include <cstdint>
#include <vector>

#include "tests/clientlib/cuda/common.hpp"
#include "tests/support/peer.hpp"
#include "tests/support/sandbox.hpp"

/// Throws unless the call succeeds.
#define OK(...) ::ctxbroker::test::require((__VA_ARGS__), #__VA_ARGS__, __FILE__, __LINE__)

/// A test whose body runs in a forked child, with `client` made for it.
#define CLIENT_TEST(Suite, Name)                        \
  struct Suite##Name {                                  \
    static void body(Client& client);                   \
  };                                                    \
  TEST_P(Suite, Name) { in_client(Suite##Name::body); } \
  void Suite##Name::body([[maybe_unused]] Client& client)

/// As CLIENT_TEST, for what the host driver cannot do.
#define GPU_CLIENT_TEST(Suite, Name)              \
  struct Suite##Name {                            \
    static void body(Client& client);             \
  };                                              \
  TEST_P(Suite, Name) {                           \
    if (!on_gpu()) GTEST_SKIP() << "needs a GPU"; \
    in_client(Suite##Name::body);                 \
  }                                               \
  void Suite##Name::body([[maybe_unused]] Client& client)

namespace ctxbroker::test {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using Words = std::vector<std::uint32_t>;

/// How many words a test's buffer has.
inline constexpr std::size_t kWords = 64;
inline constexpr std::size_t kBytes = kWords * sizeof(std::uint32_t);

void require(CUresult code, const char* call, const char* file, int line);

/// What `query(&result, arguments...)` gives. Throws if it fails.
template <class Result, class... Parameters, class... Arguments>
[[nodiscard]] Result get(CUresult (*query)(Result*, Parameters...), Arguments... arguments) {
  Result result{};
  require(query(&result, arguments...), __PRETTY_FUNCTION__, __FILE__, __LINE__);
  return result;
}

/// What `query(handle, &result)` gives. Throws if it fails.
template <class Handle, class Result>
[[nodiscard]] Result get_of(CUresult (*query)(Handle, Result*),
                            std::type_identity_t<Handle> handle) {
  Result result{};
  require(query(handle, &result), __PRETTY_FUNCTION__, __FILE__, __LINE__);
  return result;
}

/// A new buffer whose words are already `value`.
[[nodiscard]] CUdeviceptr filled(std::uint32_t value);
/// Maps one page at `address`, which it returns, for `device` to read and write.
CUdeviceptr map_page(CUdeviceptr address, CUmemGenericAllocationHandle page, CUdevice device = 0);
/// Likewise, in a new range.
[[nodiscard]] CUdeviceptr reserve_and_map(CUmemGenericAllocationHandle page, CUdevice device = 0);
/// Reads words once `stream` gets there.
[[nodiscard]] Words read(CUdeviceptr from, CUstream stream, std::size_t count = kWords);

/// The arguments of the kernel triple_and_add.
struct TripleAndAdd {
  TripleAndAdd(CUdeviceptr words, std::uint32_t addend) : values(words), add(addend) {}
  TripleAndAdd(const TripleAndAdd&) = delete;

  CUdeviceptr values;
  std::size_t count = kWords;
  std::uint32_t add;
  void* list[3] = {&values, &count, &add};
};

/// The primary context of device 0, made current, with driver_kernels.cu loaded. It is past the
/// first-time steps that wait for running kernels.
struct Client {
  Client();

  [[nodiscard]] CUfunction function(const char* name) const;
  /// Queues `word = word * 3 + add`. Two of these do not commute, so the result shows their order.
  void triple_and_add(CUdeviceptr words, std::uint32_t add, CUstream on) const;
  /// Keeps `on` busy for long enough that work which fails to wait for it overtakes it.
  void dawdle(CUstream on) const;

  CUcontext context;
  CUmodule module;
  CUstream stream;        ///< Non-blocking.
  CUstream other_stream;  ///< Non-blocking.
  CUfunction triple_and_add_function;
  CUfunction linger_function;
  CUfunction gate_function;
};

/// Runs `body` in a forked child, and expects it to succeed.
void in_client(const std::function<void(Client&)>& body);

/// A running kernel that holds up a stream until open(), or for five seconds.
class Gate {
 public:
  Gate(const Client& client, CUstream stream);
  /// Fails the test if the kernel has given up, which means that something waited for it.
  void open();

 private:
  std::uint32_t* flags_;
};

/// A host function that adds 1 to a std::atomic<int>.
void count_call(void* counter);

}  // namespace ctxbroker::test

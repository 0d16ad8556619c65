#pragma once

#include <cstddef>
#include <ctxbroker/export.hpp>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace ctxbroker {

class Stream;
namespace core {
class Session;
}  // namespace core

enum class Backend {
  kCuda,  ///< A real GPU.
  kHost,  ///< No GPU: the broker runs the host builds of kernels on CPU threads.
};

/// "cuda" or "host", and back. Any other name throws kInvalidArgument.
[[nodiscard]] CTXBROKER_API std::string_view name_of(Backend backend);
[[nodiscard]] CTXBROKER_API Backend parse_backend(std::string_view name);

/// The UUIDs of the GPUs that this process may use, in CUDA's order. Makes no context.
/// Throws kNoDevice, with the reason, if there is none.
[[nodiscard]] CTXBROKER_API std::vector<std::string> list_gpus();

/// Which broker to use. An unset field takes its value from the environment.
struct SessionOptions {
  /// Default: $CTXBROKER_BACKEND, else kCuda.
  std::optional<Backend> backend = {};
  /// An index into list_gpus(), or a UUID or a prefix of one. Default: "0".
  /// With a whole UUID, this process does not even load the NVIDIA driver.
  std::string gpu = {};
  /// Brokers with different names share nothing. Up to 32 letters, digits, '-' and '_'.
  /// Default: $CTXBROKER_NAME, else "default".
  std::string broker = {};
};

struct DeviceInfo {
  Backend backend = Backend::kCuda;
  std::string name;            ///< Such as "NVIDIA H100 80GB HBM3".
  std::string gpu;             ///< The UUID, or the host driver's index. Fits SessionOptions::gpu.
  int compute_capability = 0;  ///< 90 for sm_90.
  int multiprocessors = 0;
  int broker_pid = 0;
};

/// In bytes, but for `sessions`.
struct MemoryInfo {
  std::size_t free = 0;      ///< On the whole device, and at most what the job's limit has left.
  std::size_t total = 0;     ///< The device's, or the job's limit.
  std::size_t session = 0;   ///< Backing this session's buffers, in whole 2 MiB pages.
  std::size_t broker = 0;    ///< Backing the buffers of all the broker's sessions.
  std::size_t sessions = 0;  ///< How many sessions the broker has, dead ones with work left too.
};

/// A connection to the broker of one GPU: what a CUDA context is to an ordinary program.
/// Copies share the connection, which closes with the last object that uses it. Work that is
/// queued by then still runs. Under the drop-in, a process has one connection to each broker, which
/// its Sessions and its CUDA calls share.
class CTXBROKER_API Session {
 public:
  /// Connects, and starts the broker first if none runs.
  explicit Session(const SessionOptions& options = {});
  // Moving copies, so a Session is never empty.
  Session(const Session&) = default;
  Session& operator=(const Session&) = default;
  ~Session() = default;

  [[nodiscard]] const DeviceInfo& info() const noexcept;
  [[nodiscard]] MemoryInfo memory() const;

  /// The session's default stream.
  [[nodiscard]] Stream& stream() const noexcept;

  /// Waits for the work queued so far on all of this session's streams, and for no other session.
  void synchronize() const;

 private:
  friend struct detail::Access;
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace ctxbroker

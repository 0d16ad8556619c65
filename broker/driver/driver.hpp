// What the broker needs from a GPU. Every call may throw ipc::Failure; destructors never do.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "broker/base/lease.hpp"
#include "ipc/handshake.hpp"
#include "ipc/protocol.hpp"
#include "ipc/wake.hpp"
#include "kernels/collective.hpp"

namespace ctxbroker::broker {

using ipc::Address;
using ipc::Bytes;
using ipc::Code;
using ipc::Failure;

/// The point in a stream at which it was recorded. Thread-safe.
class DriverEvent {
 public:
  virtual ~DriverEvent() = default;
  [[nodiscard]] virtual bool finished() const = 0;
  /// Both must have finished, and have been recorded with timing.
  [[nodiscard]] virtual float milliseconds_since(const DriverEvent& start) const = 0;
};
using DriverEventRef = std::shared_ptr<const DriverEvent>;

/// A kernel, valid while its module is loaded. Used by one thread.
class DriverFunction {
 public:
  virtual ~DriverFunction() = default;

  /// Updates `attributes`. A launch may use any amount of shared memory, whatever they say: it may
  /// have been queued under an earlier setting.
  virtual void set(std::uint32_t attribute, std::int32_t value) = 0;
  [[nodiscard]] virtual std::uint64_t occupancy(const ipc::Occupancy& question) = 0;
  /// Throws what a launch of this shape would, but runs nothing.
  virtual void check_launch(const ipc::LaunchShape& shape) = 0;

  ipc::FunctionAttributes attributes{};
  std::vector<ipc::Parameter> parameters;

  [[nodiscard]] static std::uint64_t new_version() {
    static std::atomic<std::uint64_t> last = 0;
    return ++last;
  }
  /// No other function ever has this number, nor does this one after its attributes change.
  std::uint64_t version = new_version();
};

/// Unloading waits for all running work, so it is left to DeferredRelease.
class DriverModule {
 public:
  virtual ~DriverModule() = default;
  [[nodiscard]] virtual std::vector<std::string> function_names() = 0;

  // These throw kNotFound. All but the first may wait for all running work.

  virtual void find_function(const std::string& name) = 0;
  [[nodiscard]] virtual std::unique_ptr<DriverFunction> function(const std::string& name) = 0;
  [[nodiscard]] virtual ipc::Placement global(const std::string& name) = 0;
};

/// What the compiler has said so far.
struct JitLog {
  std::string info, error;
};

struct ModuleSource {
  /// An image, then any that were prelinked with it. Each is followed by a NUL.
  std::vector<std::vector<std::byte>> images;
  std::vector<ipc::JitOption> options;
  bool lazy = false;
};

class DriverLinker {
 public:
  virtual ~DriverLinker() = default;
  virtual void add(std::uint32_t input_type, std::vector<std::byte> input, const std::string& name,
                   std::span<const ipc::JitOption> options, JitLog& log) = 0;
  [[nodiscard]] virtual std::vector<std::byte> complete(JitLog& log) = 0;
};

struct KernelLaunch {
  DriverFunction* function;
  ipc::LaunchShape shape;
  std::vector<std::byte> parameters;
};
/// What a graph's node does. A copy or a fill of no bytes is given as std::monostate.
using NodeWork = std::variant<std::monostate, KernelLaunch, ipc::Box, ipc::Fill, ipc::Conditional>;

/// As in ipc::GraphBuild. All its indices are valid, and no two nodes read one condition.
struct GraphDescription {
  struct Node {
    NodeWork work;
    std::vector<std::uint32_t> dependencies;
    std::uint32_t body = 0;
  };
  std::vector<Node> nodes;
  std::vector<ipc::Condition> conditions;
};

/// Work that is put together once, and launched as one. Used by one thread.
class DriverGraph {
 public:
  virtual ~DriverGraph() = default;
  /// Gives a node other work, for the launches that come later. Neither the old work nor the new
  /// is a Conditional.
  virtual void update(std::uint32_t node, NodeWork work) = 0;
};

/// Runs work in order, asynchronously. Used by one thread. A call blocks only while the hardware
/// queue is full. Work that is queued still runs after the stream is destroyed.
class DriverStream {
 public:
  virtual ~DriverStream() = default;

  virtual void launch(DriverFunction& function, const ipc::LaunchShape& shape,
                      Bytes parameters) = 0;
  // No copy or fill is empty.
  virtual void copy(Address to, Address from, std::uint64_t size) = 0;
  virtual void copy(const ipc::Box& box) = 0;
  virtual void fill(const ipc::Fill& fill) = 0;

  [[nodiscard]] virtual DriverEventRef record(bool timing) = 0;
  virtual void wait(const DriverEvent& event) = 0;
  [[nodiscard]] virtual bool idle() const = 0;

  /// `data` may be reused on return.
  virtual void write(Address to, Bytes data) = 0;
  virtual void run(const kernels::Collective& collective) = 0;
  virtual void launch_graph(DriverGraph& graph) = 0;

  /// Whether the stream is holding launches for replay. Any other work, or a record, issues them.
  [[nodiscard]] virtual bool holds_launches() const { return false; }
  /// Issues the held launches, if the oldest was queued by `deadline`. The stream's user must keep
  /// calling this while holds_launches() is true.
  virtual void flush_launches_older_than(ipc::Clock::time_point /*deadline*/) {}
};

/// Device memory with no address yet. It must outlive its mappings.
class PhysicalMemory {
 public:
  virtual ~PhysicalMemory() = default;
  /// Maps all of it into a reserved range. Unmapping does not wait for work that uses it.
  [[nodiscard]] virtual Lease map(Address address) const = 0;
};

/// Memory that is shared with another context. Ending the lease waits for all running work.
struct SharedWithCuda {
  Address address;
  std::uint64_t size;
  ipc::CudaHandle handle;
  Lease lease;
};

struct DeviceMemory {
  std::uint64_t free, total;
};

/// Thread-safe. After a device fault, calls throw a code for which ipc::is_device_fault() holds.
class Driver {
 public:
  virtual ~Driver() = default;

  /// Each thread calls this before it uses or releases anything of the driver.
  virtual void bind_thread() = 0;

  [[nodiscard]] virtual const ipc::Device& device() const = 0;
  [[nodiscard]] virtual DeviceMemory memory() const = 0;
  /// Whether no stream has unfinished work.
  [[nodiscard]] virtual bool idle() const = 0;

  /// Has what kernels have printed so far written out. Waits for no work.
  virtual void flush_output() noexcept = 0;

  /// Throws kAddressTaken.
  [[nodiscard]] virtual Lease reserve(Address address, std::uint64_t size) = 0;
  /// `size` is in whole pages. Throws kOutOfMemory.
  [[nodiscard]] virtual std::unique_ptr<PhysicalMemory> create_memory(std::uint64_t size) = 0;
  [[nodiscard]] virtual SharedWithCuda create_exportable(std::uint64_t size) = 0;
  [[nodiscard]] virtual SharedWithCuda open_exported(const ipc::CudaHandle& handle) = 0;
  /// Lets the device use host memory at its own address. Ending the lease waits for running work.
  [[nodiscard]] virtual Lease pin(Address address, std::uint64_t size) = 0;

  /// Lower priorities run first.
  [[nodiscard]] virtual std::unique_ptr<DriverStream> create_stream(int priority) = 0;
  [[nodiscard]] virtual std::unique_ptr<DriverGraph> create_graph(GraphDescription description) = 0;

  /// May wait for all running work.
  [[nodiscard]] virtual std::unique_ptr<DriverModule> load(ModuleSource source, JitLog& log) = 0;
  [[nodiscard]] virtual std::unique_ptr<DriverLinker> create_linker(
      std::span<const ipc::JitOption> options) = 0;

  /// May wait for all running work.
  [[nodiscard]] virtual std::uint64_t raise_context_limit(std::uint32_t limit,
                                                          std::uint64_t at_least) = 0;
  [[nodiscard]] virtual ipc::TensorMap encode(const ipc::TensorMapEncode& description) = 0;
};

}  // namespace ctxbroker::broker

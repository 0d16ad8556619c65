// What the broker needs from a GPU. Every call may throw ipc::Failure; destructors never do.
//
// A call that *stalls* waits for all running work, and holds up every stream meanwhile. Make such
// calls only through the DrainCoordinator.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "broker/base/lease.hpp"
#include "ipc/base/fd.hpp"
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
class DriverProgress {
 public:
  virtual ~DriverProgress() = default;
  [[nodiscard]] virtual bool finished() const = 0;
};
using DriverProgressRef = std::shared_ptr<const DriverProgress>;

/// A point that other streams can wait for too. Asking about it also finds a fault.
class DriverEvent : public DriverProgress {
 public:
  /// Both must have finished, and have been recorded with timing.
  [[nodiscard]] virtual float milliseconds_since(const DriverEvent& start) const = 0;

  /// Whether the driver has yet to get it. Until then it has not finished, no stream may wait for
  /// it, and only its stream's thread may use it.
  [[nodiscard]] bool held() const { return held_until == ipc::Clock::time_point::max(); }
  /// When the driver got it, if it was held for replay.
  std::optional<ipc::Clock::time_point> held_until;
};
using DriverEventRef = std::shared_ptr<const DriverEvent>;

/// What kernels call on, and the context sets up before the first such kernel runs. Bits.
enum DeviceService : std::uint32_t { kDeviceOutput = 1, kDeviceHeap = 2 };
/// CUlimits: the stack of each thread, the buffer for printf, and the heap for malloc.
inline constexpr std::uint32_t kStackLimit = 0, kPrintLimit = 1, kHeapLimit = 2;
inline constexpr std::int32_t kDefaultStackBytes = 1024;

/// What the kernels of one session print and assert. It must outlive their runs. Thread-safe.
///
/// A failed assert does not fault the context. One of the failing threads stays in its kernel, so
/// that nothing later in the stream runs, and the others leave.
class KernelOutput {
 public:
  virtual ~KernelOutput() = default;
  /// The text since the last call. It has all that finished kernels have printed.
  [[nodiscard]] virtual std::string take_printed() = 0;
  /// The lines of the asserts that have failed since release(), as NVIDIA's driver words them.
  /// Empty if none has, which costs no call to find out, and while a release() lasts.
  [[nodiscard]] virtual std::string failed_asserts() = 0;
  /// Lets the failing threads leave. Until the lease ends, so do those that fail later. End it only
  /// when the session's work has finished.
  [[nodiscard]] virtual Lease release() = 0;
};

/// A kernel with one user's attributes, valid while its module is loaded. Used by one thread.
class DriverFunction {
 public:
  virtual ~DriverFunction() = default;

  /// The same kernel with the same attributes. A later set() on one does not affect the other.
  [[nodiscard]] virtual std::unique_ptr<DriverFunction> copy() const = 0;

  /// Updates `attributes`. A launch may use any amount of shared memory, whatever they say: it may
  /// have been queued under an earlier setting.
  virtual void set(std::uint32_t attribute, std::int32_t value) = 0;
  [[nodiscard]] virtual std::uint64_t occupancy(const ipc::Occupancy& question) = 0;
  /// Throws what a launch of this shape would, but runs nothing. With `grow`, it also gives the
  /// context the stack and the services that the kernel needs, which stalls. Without, the context
  /// must have them.
  virtual void check_launch(const ipc::LaunchShape& shape, bool grow) = 0;

  std::uint32_t services = 0;         ///< DeviceServices, as far as they are known.
  KernelOutput* output = nullptr;     ///< Gets what launches and graph nodes print and assert.
  const std::string* name = nullptr;  ///< For traces. It outlives the function's launches.
  ipc::FunctionAttributes attributes{};
  std::vector<ipc::Parameter> parameters;

  [[nodiscard]] static std::uint64_t new_version() {
    static std::atomic<std::uint64_t> last = 0;
    return ++last;
  }
  /// No other function ever has this number, nor does this one after its attributes change.
  std::uint64_t version = new_version();
};

/// Destroying it stalls, once it is on the GPU. Thread-safe.
class DriverModule {
 public:
  virtual ~DriverModule() = default;
  [[nodiscard]] virtual std::vector<std::string> function_names() = 0;
  /// Puts the module's variables on the GPU. Stalls. Call it before function() and global().
  virtual void place() = 0;

  // These throw kNotFound.

  virtual void find_function(const std::string& name) = 0;
  /// Puts the kernel on the GPU. Stalls. Ask only once for each, and copy the result.
  [[nodiscard]] virtual std::unique_ptr<DriverFunction> function(const std::string& name) = 0;
  [[nodiscard]] virtual ipc::Placement global(const std::string& name) = 0;
};

/// What the compiler has said so far.
struct JitLog {
  std::string info, error;
};

/// Device memory of ImageFacts::storage_bytes for an image's writable variables.
struct VariablePlace {
  Address address = 0;          ///< If 0, the driver places the variables.
  bool initialized = false;     ///< Otherwise DriverModule::place() writes their initial values.
  ipc::ManagedPlace managed{};  ///< Needed with an address, if the image has such variables.
};

struct ModuleSource {
  /// An image, then any that were prelinked with it. Each is followed by a NUL.
  std::vector<std::vector<std::byte>> images;
  std::vector<ipc::JitOption> options;
  VariablePlace variables;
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
/// For one of the broker's own kernels.
[[nodiscard]] inline KernelLaunch launch_of(DriverFunction& kernel, kernels::GpuLaunch plan) {
  return {&kernel,
          {.grid = {plan.blocks_x, plan.blocks_y, 1}, .block = {plan.threads, 1, 1}},
          std::move(plan.parameters)};
}

/// What a graph's node does. A copy or a fill of no bytes is given as std::monostate. An event,
/// from DriverStream::create_event(), is recorded by one launch; give the node another for the
/// next.
using NodeWork = std::variant<std::monostate, KernelLaunch, ipc::Box, ipc::Fill, ipc::Conditional,
                              DriverEventRef>;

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

/// What streams and graphs take from two pools of the context. Making one stalls if it takes more
/// than has ever been in use.
struct PoolUse {
  std::size_t queues = 0;  ///< One for a stream, and one for each parallel branch of a graph.
  std::size_t nodes = 0;

  friend PoolUse operator+(PoolUse a, PoolUse b) {
    return {a.queues + b.queues, a.nodes + b.nodes};
  }
};

/// Work that is put together once, and launched as one. Destroying it stalls if it has conditions.
/// Used by one thread.
class DriverGraph {
 public:
  virtual ~DriverGraph() = default;
  /// Gives a node other work, for the launches that come later. Neither the old work nor the new
  /// is a Conditional.
  virtual void update(std::uint32_t node, NodeWork work) = 0;

  Lease room;  ///< In the context's pools.
  /// If set, gets the parts that an update has replaced and whose destruction stalls.
  std::function<void(Lease)> release_later;
};

/// A CUDA array, with all its levels. Destroying it stalls.
class DriverArray {
 public:
  virtual ~DriverArray() = default;
};

/// A texture or a surface. Ending the lease stalls.
struct DriverTexture {
  std::uint64_t handle;
  Lease lease;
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
  virtual void copy(DriverArray& array, const ipc::ArrayCopy& how) = 0;
  virtual void fill(const ipc::Fill& fill) = 0;

  [[nodiscard]] virtual DriverEventRef record(bool timing) = 0;
  /// As record(true), but no client has asked for it.
  [[nodiscard]] virtual DriverEventRef record_own_time() { return record(true); }
  /// A point that the GPU reports in host memory, so that asking about it costs no call. Keep the
  /// result until it has finished.
  [[nodiscard]] virtual DriverProgressRef record_progress() { return record(false); }
  virtual void wait(const DriverEvent& event) = 0;
  [[nodiscard]] virtual bool idle() const = 0;

  /// `data` may be reused on return.
  virtual void write(Address to, Bytes data) = 0;
  virtual void run(const kernels::Collective& collective) = 0;
  virtual void launch_graph(DriverGraph& graph) = 0;

  // What replay needs of a real stream.

  /// One of kernels::gpu_kernel_names(), for a graph's node, or null. Valid while the stream lives.
  [[nodiscard]] virtual DriverFunction* own_kernel(const std::string& /*name*/) { return nullptr; }
  /// An event without timing, for record_created() or a graph's node to record once. May be null.
  [[nodiscard]] virtual std::shared_ptr<DriverEvent> create_event() { return nullptr; }
  virtual void record_created(const DriverEvent& /*event*/) {}

  // What a stream with replay does besides.

  /// As copy(), for memory that any kernel can read and write. It may be held with launches.
  virtual void copy_in_run(Address to, Address from, std::uint64_t size) { copy(to, from, size); }
  /// As record(false), but the event may be held with launches.
  [[nodiscard]] virtual DriverEventRef record_in_run() { return record(false); }
  /// Issues the held launches, if `event` is held with them.
  virtual void release(const DriverEvent& /*event*/) {}
  /// Whether the stream is holding launches. Fills join them, as do the two above. Any other work,
  /// or a record, issues them.
  [[nodiscard]] virtual bool holds_launches() const { return false; }
  /// Issues the held launches, if the oldest was queued by `deadline`. The stream's user must keep
  /// calling this while holds_launches() is true.
  virtual void flush_launches_older_than(ipc::Clock::time_point /*deadline*/) {}

  Lease room;  ///< In the context's pools.
};

/// Makes streams and graphs whose kernels run on one set of multiprocessors. A graph stays on those
/// of its maker, whichever stream launches it. Thread-safe.
class WorkTarget {
 public:
  virtual ~WorkTarget() = default;
  /// Lower priorities run first.
  [[nodiscard]] virtual std::unique_ptr<DriverStream> create_stream(int priority) = 0;
  /// The memory that its copies and fills name must be mapped, now and at each update.
  [[nodiscard]] virtual std::unique_ptr<DriverGraph> create_graph(GraphDescription description) = 0;
  /// Until the lease ends, this thread's checks of launches and questions about occupancy are about
  /// these multiprocessors. Other threads' calls of this object may wait meanwhile.
  [[nodiscard]] virtual Lease enter() { return nullptr; }
};

/// Where memory lies that the device can reach.
enum class Place { kDevice, kHost };

/// A write to memory that is mapped for reading is a device fault.
enum class Access { kReadWrite, kRead };

/// Memory with no address yet. It must outlive its mappings.
class PhysicalMemory {
 public:
  virtual ~PhysicalMemory() = default;
  /// Maps all of it into a reserved range. Unmapping does not wait for work that uses it.
  [[nodiscard]] virtual Lease map(Address address, Access access) const = 0;
  /// A descriptor that keeps the memory, for Driver::import_memory() in any process. Empty if none
  /// can be made. Ask at most once, and only of new memory.
  [[nodiscard]] virtual ipc::Fd export_descriptor() = 0;
};

/// Memory that is shared with another context. Ending the lease stalls.
struct SharedWithCuda {
  Address address;
  std::uint64_t size;
  ipc::CudaHandle handle;
  Lease lease;
};

inline constexpr std::uint64_t kPinnedPieceBytes = 32 << 20;

struct DeviceMemory {
  std::uint64_t free, total;
};

/// Device memory that clients cannot count on.
struct DriverOverhead {
  std::uint64_t context = 0;  ///< The least that the context takes.
  std::uint64_t growth = 0;   ///< What should stay free for page tables, streams and code.
};

/// Thread-safe. After a device fault, calls throw a code for which ipc::is_device_fault() holds.
class Driver : public WorkTarget {
 public:
  /// Each thread calls this before it uses or releases anything of the driver.
  virtual void bind_thread() = 0;

  [[nodiscard]] virtual const ipc::Device& device() const = 0;
  [[nodiscard]] virtual DeviceMemory memory() const = 0;
  [[nodiscard]] virtual DriverOverhead overhead() const { return {}; }

  /// Has what kernels have printed so far written out. Waits for no work.
  virtual void flush_output() noexcept = 0;

  /// Stalls nobody.
  [[nodiscard]] virtual std::unique_ptr<KernelOutput> create_output() { return nullptr; }

  /// Throws kAddressTaken.
  [[nodiscard]] virtual Lease reserve(Address address, std::uint64_t size) = 0;
  /// `size` is in whole pages. Throws kOutOfMemory. On the host it takes 0.25 ms for each MiB, and
  /// other calls that allocate wait meanwhile. Mapping that takes 2 MiB of the device for each GiB.
  [[nodiscard]] virtual std::unique_ptr<PhysicalMemory> create_memory(std::uint64_t size,
                                                                      Place place) = 0;
  [[nodiscard]] virtual std::unique_ptr<PhysicalMemory> import_memory(const ipc::Fd& descriptor,
                                                                      std::uint64_t size,
                                                                      Place place) = 0;
  [[nodiscard]] virtual SharedWithCuda create_exportable(std::uint64_t size) = 0;
  [[nodiscard]] virtual SharedWithCuda open_exported(const ipc::CudaHandle& handle) = 0;
  /// Lets the device use host memory at its own address. Ending the lease stalls. Other calls
  /// wait while this one runs, so a range must not cross a multiple of kPinnedPieceBytes.
  [[nodiscard]] virtual Lease pin(Address address, std::uint64_t size) = 0;

  /// The sizes of the groups into which the multiprocessors can be divided, the most capable first.
  /// Empty if they cannot be. It costs no call.
  [[nodiscard]] virtual std::vector<std::int32_t> multiprocessor_groups() const { return {}; }
  /// For work on these groups alone. Making it stalls, and so does destroying it, which must wait
  /// for the end of its streams.
  [[nodiscard]] virtual std::shared_ptr<WorkTarget> create_partition(
      std::span<const std::size_t> /*groups*/) {
    throw Failure(Code::kNotSupported, "this device cannot be divided");
  }

  /// Makes the pools large enough for `more` than is in use, as far as memory allows. Stalls.
  virtual void grow_pools(PoolUse more) noexcept = 0;

  /// May compile, but puts nothing on the GPU. `source` must outlive the module.
  [[nodiscard]] virtual std::unique_ptr<DriverModule> load(const ModuleSource& source,
                                                           JitLog& log) = 0;
  [[nodiscard]] virtual std::unique_ptr<DriverLinker> create_linker(
      std::span<const ipc::JitOption> options) = 0;

  /// Stalls if the limit is below `at_least`.
  [[nodiscard]] virtual std::uint64_t raise_context_limit(std::uint32_t limit,
                                                          std::uint64_t at_least) = 0;
  /// Gives back the memory that the limit takes beyond `to`. Stalls.
  virtual void lower_context_limit(std::uint32_t limit, std::uint64_t to) = 0;
  /// The shape has passed ArrayShape::bytes().
  [[nodiscard]] virtual std::shared_ptr<DriverArray> create_array(const ipc::ArrayShape& shape) = 0;
  /// `array` is null for linear memory.
  [[nodiscard]] virtual DriverTexture create_texture(const ipc::TextureCreate& description,
                                                     DriverArray* array) = 0;
  [[nodiscard]] virtual ipc::TensorMap encode(const ipc::TensorMapEncode& description) = 0;
};

}  // namespace ctxbroker::broker

// What the broker needs from a GPU. Every call may throw ipc::Failure; destructors never do.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "ipc/handshake.hpp"
#include "ipc/protocol.hpp"
#include "kernels/collective.hpp"

namespace ctxbroker::broker {

using ipc::Address;
using ipc::Bytes;
using ipc::Code;
using ipc::Failure;

/// Holds something until its last copy is destroyed.
using Lease = std::shared_ptr<const void>;

/// A lease that calls `release` at its end.
template <class Release>
[[nodiscard]] Lease make_lease(Release release) {
  struct Holder {
    explicit Holder(Release&& function) : call(std::move(function)) {}
    Holder(const Holder&) = delete;
    ~Holder() { call(); }
    Release call;
  };
  return std::make_shared<Holder>(std::move(release));
}

/// The point in a stream at which it was recorded. Thread-safe.
class DriverEvent {
 public:
  virtual ~DriverEvent() = default;
  [[nodiscard]] virtual bool finished() const = 0;
  /// Both must have finished, and have been recorded with timing.
  [[nodiscard]] virtual float milliseconds_since(const DriverEvent& start) const = 0;
};
using EventRef = std::shared_ptr<const DriverEvent>;

/// A kernel, valid while its module is loaded. Used by one thread.
class DriverFunction {
 public:
  virtual ~DriverFunction() = default;

  ipc::FunctionLimits limits{};
  std::vector<ipc::Parameter> parameters;
};

/// Unloading waits for all running work, so it is left to the Janitor.
class DriverModule {
 public:
  virtual ~DriverModule() = default;
  /// Both throw kNotFound, and may wait for all running work.
  [[nodiscard]] virtual std::unique_ptr<DriverFunction> function(const std::string& name) = 0;
  [[nodiscard]] virtual ipc::Placement global(const std::string& name) = 0;
};

/// Runs work in order, asynchronously. Used by one thread. A call blocks only while the hardware
/// queue is full. Work that is queued still runs after the stream is destroyed.
class DriverStream {
 public:
  virtual ~DriverStream() = default;

  [[nodiscard]] virtual EventRef record(bool timing) = 0;
  virtual void wait(const DriverEvent& event) = 0;
  [[nodiscard]] virtual bool idle() const = 0;

  virtual void launch(DriverFunction& function, const ipc::LaunchShape& shape,
                      Bytes parameters) = 0;
  virtual void copy(Address to, Address from, std::uint64_t size) = 0;
  /// `data` may be reused on return.
  virtual void write(Address to, Bytes data) = 0;
  virtual void fill(const kernels::Fill& fill) = 0;
  virtual void run(const kernels::Collective& collective) = 0;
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
  /// A NUL follows the last byte of `image`. May wait for all running work.
  [[nodiscard]] virtual std::unique_ptr<DriverModule> load(Bytes image) = 0;
};

}  // namespace ctxbroker::broker

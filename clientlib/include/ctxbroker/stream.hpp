#pragma once

#include <array>
#include <chrono>
#include <cstddef>
#include <ctxbroker/buffer.hpp>
#include <ctxbroker/module.hpp>
#include <ctxbroker/tensor.hpp>
#include <memory>
#include <ranges>
#include <span>
#include <type_traits>
#include <vector>

struct CUstream_st;

namespace ctxbroker {

namespace core {
class Event;
class Stream;
}  // namespace core

struct Dim3 {
  // NOLINTNEXTLINE(google-explicit-constructor): as CUDA's dim3.
  constexpr Dim3(unsigned width = 1, unsigned height = 1, unsigned depth = 1) noexcept
      : x(width), y(height), z(depth) {}
  unsigned x, y, z;
};

/// What goes between `<<<` and `>>>`.
struct LaunchConfig {
  Dim3 grid = {};
  Dim3 block = {};
  std::size_t shared_bytes = 0;  ///< Up to the device's opt-in maximum, with no further set-up.

  /// One thread for each of `count` elements, rounded up to whole blocks.
  [[nodiscard]] static constexpr LaunchConfig over(std::size_t count, unsigned threads = 256) {
    const std::size_t blocks = count == 0 || threads == 0 ? 1 : (count - 1) / threads + 1;
    return {blocks > ~0U ? ~0U : static_cast<unsigned>(blocks), threads};
  }
};

/// A point in a stream's work. Move-only. An event that was never recorded is done.
class CTXBROKER_API Event {
 public:
  enum class Timing { kOff, kOn };

  explicit Event(const Session& session, Timing timing = Timing::kOff);
  Event(Event&&) noexcept = default;
  Event& operator=(Event&&) noexcept = default;
  ~Event() = default;

  /// Whether the work before the latest record has finished.
  [[nodiscard]] bool done() const;
  void synchronize() const;
  /// Waits for both events, and gives the device's time between them. Both need Timing::kOn.
  [[nodiscard]] std::chrono::duration<double, std::milli> since(const Event& start) const;

 private:
  friend struct detail::Access;
  std::shared_ptr<core::Event> event_;
};

/// Contiguous host memory that may be copied as bytes: a vector, array, span or string.
template <class R>
concept HostRange = std::ranges::contiguous_range<R> && std::ranges::sized_range<R> &&
    std::is_trivially_copyable_v<std::ranges::range_value_t<R>>;

/// An ordered queue of work. Move-only. Streams, the default one too, run independently of each
/// other. Destroying one does not wait, and its work still runs.
///
/// Calls check their arguments, queue the work and return. They block only when 768
/// commands of this stream are unfinished, or where the comment says so.
class CTXBROKER_API Stream {
 public:
  explicit Stream(const Session& session);
  Stream(Stream&&) noexcept = default;
  Stream& operator=(Stream&&) noexcept = default;
  ~Stream() = default;

  /// Copies within the device. The sizes must be equal.
  void copy(DeviceSpan to, DeviceSpan from);

  /// Copies to the device. The sizes must be equal. Pinned memory is read when the stream gets
  /// there. Other memory may be reused on return, and more than 64 KiB of it waits for the stream.
  template <HostRange R>
  void upload(DeviceSpan to, const R& from) {
    upload_bytes(to, std::as_bytes(std::span(from)));
  }

  /// Copies to the host. The sizes must be equal. Pinned memory is written when the stream gets
  /// there. Other memory is written on return, so the call waits for the stream.
  template <HostRange R>
  void download(R&& to, DeviceSpan from) {
    download_bytes(std::as_writable_bytes(std::span(to)), from);
  }

  /// Waits for the stream and returns the contents of `from`.
  template <class T>
  [[nodiscard]] std::vector<T> download(DeviceSpan from) {
    std::vector<T> values(from.size / sizeof(T));
    download(values, from);
    return values;
  }

  /// Repeats the 1, 2, 4 or 8 bytes of `value`. The address and size must be multiples of that.
  template <class T>
  requires std::is_trivially_copyable_v<T>
  void fill(DeviceSpan to, const T& value) { fill_bytes(to, std::as_bytes(std::span(&value, 1))); }

  /// Launches `kernel`. A Buffer, PinnedBuffer, Tensor or DeviceSpan is passed as its address.
  /// Throws kInvalidArgument unless the arguments have the kernel's count and sizes.
  template <class... Arguments>
  void launch(const Kernel& kernel, const LaunchConfig& config, const Arguments&... arguments) {
    launch_values(kernel, config, argument(arguments)...);
  }

  /// As launch(), with the bytes of each argument.
  void launch_bytes(const Kernel& kernel, const LaunchConfig& config,
                    std::span<const std::span<const std::byte>> arguments);

  /// Moves `event` to the current end of this stream.
  void record(Event& event);
  /// Makes later work wait for the latest record of `event`. Recording it again changes nothing.
  void wait(const Event& event);

  /// Whether all queued work has finished.
  [[nodiscard]] bool done() const;
  /// Throws if the stream is held up by a collective that failed.
  void synchronize() const;

  /// This stream as a `cudaStream_t`, for `<<<>>>` launches and CUDA's libraries. It is valid while
  /// this object is. Throws kNotSupported unless the process runs under `ctxbroker run`, or links
  /// ctxbroker::cuda.
  [[nodiscard]] CUstream_st* native_handle() const;

 private:
  friend struct detail::Access;
  Stream() = default;

  void upload_bytes(DeviceSpan to, std::span<const std::byte> from);
  void download_bytes(std::span<std::byte> to, DeviceSpan from);
  void fill_bytes(DeviceSpan to, std::span<const std::byte> value);

  static void* argument(const Buffer& buffer) { return buffer.data(); }
  static void* argument(const PinnedBuffer& buffer) { return buffer.data(); }
  static void* argument(const Tensor& tensor) { return tensor.data(); }
  static void* argument(const DeviceSpan& span) { return span.data; }
  template <class T>
  static const T& argument(const T& value) {
    static_assert(std::is_trivially_copyable_v<T>, "a kernel argument must be trivially copyable");
    return value;
  }

  template <class... Values>
  void launch_values(const Kernel& kernel, const LaunchConfig& config, const Values&... values) {
    const std::array<std::span<const std::byte>, sizeof...(Values)> bytes{
        std::as_bytes(std::span(&values, 1))...};
    launch_bytes(kernel, config, bytes);
  }

  std::shared_ptr<core::Stream> stream_;
  mutable std::shared_ptr<CUstream_st> native_;
};

}  // namespace ctxbroker

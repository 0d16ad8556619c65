#pragma once

#include <array>
#include <cstddef>
#include <ctxbroker/session.hpp>
#include <memory>
#include <span>

namespace ctxbroker {

namespace core {
class Allocation;
}  // namespace core

/// Bytes of device memory. Copied freely; frees nothing. The host cannot read `data`.
struct CTXBROKER_API DeviceSpan {
  void* data = nullptr;
  std::size_t size = 0;

  /// Throws kInvalidArgument if the part does not fit.
  [[nodiscard]] DeviceSpan subspan(std::size_t offset, std::size_t bytes) const;
};

/// Names a buffer to the other clients of its broker. Send the bytes by any means.
struct IpcHandle {
  std::array<std::byte, 64> bytes{};
};

/// The bytes of a real `cudaIpcMemHandle_t`, for a process that has its own context.
struct CudaIpcHandle {
  std::array<std::byte, 64> bytes{};
};

/// Device memory, aligned to 256 bytes or more. Move-only.
///
/// Destroying a buffer does not wait. Its memory is reused only when the work queued so far on all
/// the session's streams has finished, and every other holder has let go or died.
class CTXBROKER_API Buffer {
 public:
  Buffer() = default;
  /// The contents are undefined. Throws kOutOfMemory, after which the session goes on working.
  Buffer(const Session& session, std::size_t bytes);

  /// A buffer for which cuda_ipc_handle() works. It takes whole 2 MiB pages, and freeing it
  /// briefly stalls the broker's other clients.
  [[nodiscard]] static Buffer exportable(const Session& session, std::size_t bytes);

  /// Maps the memory behind `handle`, with no copy, and becomes one of its holders.
  /// Throws kNotFound if every holder is gone, or if the handle is from another broker.
  [[nodiscard]] static Buffer open(const Session& session, const IpcHandle& handle);

  /// Maps memory that a process outside the broker exported with `cudaIpcGetMemHandle`. That
  /// process must keep it allocated meanwhile. The host driver throws kNotSupported.
  [[nodiscard]] static Buffer open(const Session& session, const CudaIpcHandle& handle);

  Buffer(Buffer&&) noexcept = default;
  Buffer& operator=(Buffer&&) noexcept = default;
  ~Buffer() = default;

  /// A handle orders no work. A TensorQueue does.
  [[nodiscard]] IpcHandle ipc_handle() const;

  /// For `cudaIpcOpenMemHandle`. Keep the buffer until that process has closed the handle.
  /// Throws kInvalidArgument unless the buffer is exportable(), kNotSupported on the host driver.
  [[nodiscard]] CudaIpcHandle cuda_ipc_handle() const;

  /// The device address.
  template <class T = void>
  [[nodiscard]] T* data() const noexcept {
    return static_cast<T*>(span().data);
  }
  [[nodiscard]] std::size_t size() const noexcept { return span().size; }
  [[nodiscard]] DeviceSpan span() const noexcept { return allocation_ ? span_ : DeviceSpan{}; }
  operator DeviceSpan() const noexcept { return span(); }  // NOLINT(google-explicit-constructor)

 private:
  friend struct detail::Access;
  std::shared_ptr<core::Allocation> allocation_;
  DeviceSpan span_;
};

/// Page-locked host memory. Copies to and from it do not wait, and kernels can use its address.
/// Move-only. Destroying it waits for the work queued so far on the session's streams.
class CTXBROKER_API PinnedBuffer {
 public:
  PinnedBuffer() = default;
  /// The contents are undefined.
  PinnedBuffer(const Session& session, std::size_t bytes);

  PinnedBuffer(PinnedBuffer&&) noexcept = default;
  PinnedBuffer& operator=(PinnedBuffer&&) noexcept = default;
  ~PinnedBuffer() = default;

  template <class T = void>
  [[nodiscard]] T* data() const noexcept {
    return static_cast<T*>(memory_.get());
  }
  [[nodiscard]] std::size_t size() const noexcept { return memory_ ? size_ : 0; }
  template <class T = std::byte>
  [[nodiscard]] std::span<T> span() const noexcept {
    return {data<T>(), size() / sizeof(T)};
  }

 private:
  std::shared_ptr<void> memory_;
  std::size_t size_ = 0;
};

}  // namespace ctxbroker

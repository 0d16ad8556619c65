#pragma once

#include <cstddef>
#include <ctxbroker/buffer.hpp>
#include <ctxbroker/dtype.hpp>
#include <memory>
#include <vector>

namespace ctxbroker {

/// Sizes, outermost first. At most Tensor::kMaxDimensions. An empty shape is one element.
using Shape = std::vector<std::size_t>;

/// A dense, row-major array in device memory. Copies, slices and reshapes share one Buffer, which
/// lives as long as any of them.
class CTXBROKER_API Tensor {
 public:
  static constexpr std::size_t kMaxDimensions = 16;

  Tensor() = default;
  /// Allocates. The contents are undefined.
  Tensor(const Session& session, DType dtype, Shape shape);
  /// Takes over `buffer`, and uses it from byte `offset`, a multiple of the element size.
  Tensor(Buffer&& buffer, DType dtype, Shape shape, std::size_t offset = 0);

  [[nodiscard]] DType dtype() const noexcept { return dtype_; }
  [[nodiscard]] const Shape& shape() const noexcept { return shape_; }
  /// The number of elements.
  [[nodiscard]] std::size_t count() const { return span().size / size_of(dtype_); }
  /// The device address.
  template <class T = void>
  [[nodiscard]] T* data() const noexcept {
    return static_cast<T*>(span().data);
  }
  [[nodiscard]] DeviceSpan span() const noexcept { return buffer_ ? span_ : DeviceSpan{}; }
  operator DeviceSpan() const noexcept { return span(); }  // NOLINT(google-explicit-constructor)
  /// The whole buffer that this tensor is a part of.
  [[nodiscard]] const Buffer& buffer() const;

  /// Rows [begin, end) of the outermost dimension.
  [[nodiscard]] Tensor slice(std::size_t begin, std::size_t end) const;
  /// The same elements in another shape with the same count.
  [[nodiscard]] Tensor reshape(Shape shape) const;

 private:
  std::shared_ptr<const Buffer> buffer_;
  DeviceSpan span_;
  DType dtype_ = DType::kUint8;
  Shape shape_ = {0};
};

}  // namespace ctxbroker

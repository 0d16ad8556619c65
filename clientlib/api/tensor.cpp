#include "clientlib/api/access.hpp"
#include "ipc/commands/operation.hpp"

namespace ctxbroker {
namespace {

std::size_t bytes_for(DType dtype, const Shape& shape) {
  if (shape.size() > Tensor::kMaxDimensions) {
    throw Error(ErrorCode::kInvalidArgument, ipc::text("a tensor may have ", Tensor::kMaxDimensions,
                                                       " dimensions, not ", shape.size()));
  }
  std::size_t bytes = size_of(dtype);
  if (std::ranges::find(shape, 0) != shape.end()) return 0;
  for (const std::size_t size : shape) {
    if (__builtin_mul_overflow(bytes, size, &bytes)) {
      throw Error(ErrorCode::kInvalidArgument, "the tensor's size in bytes overflows");
    }
  }
  return bytes;
}

}  // namespace

std::size_t size_of(DType dtype) {
  return guarded([&] { return ipc::element_size(static_cast<std::uint8_t>(dtype)); });
}

std::string_view name_of(DType dtype) {
  return guarded([&] { return ipc::element_name(static_cast<std::uint8_t>(dtype)); });
}

Tensor::Tensor(const Session& session, DType dtype, Shape shape)
    : buffer_(std::make_shared<Buffer>(session, bytes_for(dtype, shape))),
      span_(*buffer_),
      dtype_(dtype),
      shape_(std::move(shape)) {}

Tensor::Tensor(Buffer&& buffer, DType dtype, Shape shape, std::size_t offset)
    : span_(buffer.span().subspan(offset, bytes_for(dtype, shape))),
      dtype_(dtype),
      shape_(std::move(shape)) {
  if (offset % size_of(dtype) != 0) {
    throw Error(ErrorCode::kInvalidArgument,
                ipc::text("offset ", offset, " is not a multiple of the size of ", name_of(dtype)));
  }
  buffer_ = std::make_shared<Buffer>(std::move(buffer));
}

const Buffer& Tensor::buffer() const {
  static const Buffer none;
  return buffer_ ? *buffer_ : none;
}

Tensor Tensor::slice(std::size_t begin, std::size_t end) const {
  if (shape_.empty()) throw Error(ErrorCode::kInvalidArgument, "a scalar has no rows to slice");
  if (begin > end || end > shape_[0]) {
    throw Error(ErrorCode::kInvalidArgument,
                ipc::text("rows [", begin, ", ", end, ") are not within the tensor's ", shape_[0]));
  }
  const std::size_t row = shape_[0] == 0 ? 0 : span_.size / shape_[0];
  Tensor part = *this;
  part.span_ = span_.subspan(begin * row, (end - begin) * row);
  part.shape_[0] = end - begin;
  return part;
}

Tensor Tensor::reshape(Shape shape) const {
  if (const std::size_t bytes = bytes_for(dtype_, shape); bytes != span().size) {
    throw Error(ErrorCode::kInvalidArgument,
                ipc::text("cannot reshape ", count(), " elements to a shape with ",
                          bytes / size_of(dtype_)));
  }
  Tensor reshaped = *this;
  reshaped.shape_ = std::move(shape);
  return reshaped;
}

}  // namespace ctxbroker

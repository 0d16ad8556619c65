#include <bit>

#include "clientlib/api/access.hpp"
#include "clientlib/core/tensor_queue.hpp"

namespace ctxbroker {
namespace {

static_assert(TensorQueue::kMaxCapacity == ipc::kMaxQueueCapacity);

struct TensorLabel {
  std::uint64_t dtype, offset, dimensions, unused;
  std::array<std::uint64_t, Tensor::kMaxDimensions> shape;
};

core::Queue::Entry entry_for(const Tensor& tensor) {
  TensorLabel label{
      .dtype = static_cast<std::uint64_t>(tensor.dtype()),
      .offset = core::address_of(tensor.data()) - core::address_of(tensor.buffer().data()),
      .dimensions = tensor.shape().size()};
  std::ranges::copy(tensor.shape(), label.shape.begin());
  if (tensor.shape().empty() && tensor.count() == 0) {
    throw Failure(Code::kInvalidValue, "this Tensor was moved from");
  }
  return {Access::core(tensor.buffer()), std::bit_cast<ipc::Label>(label)};
}

Tensor tensor_for(core::Queue::Entry entry) {
  const auto label = std::bit_cast<TensorLabel>(entry.label);
  const auto sizes = std::span(label.shape).first(std::min(label.dimensions, label.shape.size()));
  return {Access::make_buffer(std::move(entry.allocation)), static_cast<DType>(label.dtype),
          Shape(sizes.begin(), sizes.end()), label.offset};
}

}  // namespace

TensorQueue::TensorQueue(const Session& session, std::string_view name, std::size_t capacity) {
  guarded([&] { queue_ = std::make_shared<core::Queue>(Access::core(session), name, capacity); });
}

void TensorQueue::push(const Tensor& tensor, Stream& stream) {
  std::ignore = try_push(tensor, stream, std::chrono::milliseconds::max());
}

bool TensorQueue::try_push(const Tensor& tensor, Stream& stream,
                           std::chrono::milliseconds timeout) {
  return guarded([&] {
    return live(queue_, "TensorQueue")
        ->push(entry_for(tensor), *Access::core(stream), core::deadline_after(timeout));
  });
}

Tensor TensorQueue::pop(Stream& stream) {
  return try_pop(stream, std::chrono::milliseconds::max()).value();
}

std::optional<Tensor> TensorQueue::try_pop(Stream& stream, std::chrono::milliseconds timeout) {
  return guarded([&]() -> std::optional<Tensor> {
    auto entry =
        live(queue_, "TensorQueue")->pop(*Access::core(stream), core::deadline_after(timeout));
    if (!entry) return std::nullopt;
    return tensor_for(std::move(*entry));
  });
}

}  // namespace ctxbroker

#include "clientlib/api/access.hpp"
#include "clientlib/core/event.hpp"
#include "clientlib/core/module.hpp"
#include "clientlib/core/transfer.hpp"
#include "clientlib/cuda/entry/interop.hpp"

namespace ctxbroker {
namespace {

using core::address_of;

void check_sizes(std::size_t to, std::size_t from) {
  if (to == from) return;
  throw Failure(Code::kInvalidValue, "cannot copy ", from, " bytes into ", to,
                "; the sizes must be equal");
}

/// The result is valid until this thread's next call.
ipc::Bytes pack(const core::Function& function, std::span<const ipc::Bytes> arguments) {
  if (arguments.size() != function.parameters().size()) {
    throw Failure(Code::kInvalidValue, ipc::printable(function.name), " takes ",
                  function.parameters().size(), " arguments, not ", arguments.size());
  }
  thread_local std::array<std::byte, 32 << 10> packed;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const auto [offset, size] = function.parameters()[i];
    if (arguments[i].size() != size || offset + std::size_t{size} > packed.size()) {
      throw Failure(Code::kInvalidValue, "argument ", i + 1, " of ", ipc::printable(function.name),
                    " must have ", size, " bytes, not ", arguments[i].size());
    }
    std::ranges::copy(arguments[i], packed.begin() + offset);
  }
  return ipc::Bytes(packed).first(ipc::packed_size(function.parameters()));
}

}  // namespace

Event::Event(const Session& session, Timing timing) {
  guarded([&] {
    event_ = std::make_shared<core::Event>(Access::core(session), timing == Timing::kOn);
  });
}

bool Event::done() const {
  return guarded([&] { return Access::core(*this).done(); });
}

void Event::synchronize() const {
  guarded([&] { Access::core(*this).synchronize(); });
}

std::chrono::duration<double, std::milli> Event::since(const Event& start) const {
  return guarded([&] {
    Access::core(*this).check_timed(Access::core(start));
    start.synchronize();
    synchronize();
    return std::chrono::duration<double, std::milli>(event_->milliseconds_since(*start.event_));
  });
}

Stream::Stream(const Session& session) {
  guarded([&] { stream_ = std::make_shared<core::Stream>(Access::core(session)); });
}

void Stream::copy(DeviceSpan to, DeviceSpan from) {
  guarded([&] {
    check_sizes(to.size, from.size);
    core::copy(*Access::core(*this), address_of(to.data), address_of(from.data), from.size);
  });
}

void Stream::upload_bytes(DeviceSpan to, std::span<const std::byte> from) {
  guarded([&] {
    check_sizes(to.size, from.size());
    core::upload(*Access::core(*this), address_of(to.data), from);
  });
}

void Stream::download_bytes(std::span<std::byte> to, DeviceSpan from) {
  guarded([&] {
    check_sizes(to.size(), from.size);
    core::download(*Access::core(*this), to, address_of(from.data));
  });
}

void Stream::fill_bytes(DeviceSpan to, std::span<const std::byte> value) {
  guarded([&] {
    std::uint64_t bits = 0;
    std::memcpy(&bits, value.data(), std::min(value.size(), sizeof bits));
    core::fill(*Access::core(*this), address_of(to.data), to.size, bits, value.size());
  });
}

void Stream::launch_bytes(const Kernel& kernel, const LaunchConfig& config,
                          std::span<const std::span<const std::byte>> arguments) {
  guarded([&] {
    const core::Function& function = Access::core(kernel);
    const auto& [grid, block, shared_bytes] = config;
    const ipc::LaunchShape shape{
        {grid.x, grid.y, grid.z},
        {block.x, block.y, block.z},
        static_cast<std::uint32_t>(std::min<std::size_t>(shared_bytes, ~0U))};
    function.check(shape);
    function.launch(*Access::core(*this), shape, pack(function, arguments));
  });
}

CUstream_st* Stream::native_handle() const {
  return guarded([&] { return cuda::adopt_stream(Access::core(*this), native_); });
}

void Stream::record(Event& event) {
  guarded([&] { Access::core(event).record(*Access::core(*this)); });
}

void Stream::wait(const Event& event) {
  guarded([&] { Access::core(event).make_stream_wait(*Access::core(*this)); });
}

bool Stream::done() const {
  return guarded([&] { return Access::core(*this)->done(); });
}

void Stream::synchronize() const {
  guarded([&] { Access::core(*this)->synchronize(); });
}

}  // namespace ctxbroker

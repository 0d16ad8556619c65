// What the typed API's files share: the way to the core's objects, and the way back for errors.
#pragma once

#include <ctxbroker/ctxbroker.hpp>

#include "clientlib/core/session/session.hpp"

namespace ctxbroker {

using ipc::Code;
using ipc::Failure;

struct Session::State {
  core::SessionRef core;
  DeviceInfo info;
  Stream stream;
};

namespace detail {

/// Throws the exception being handled, as an Error.
[[noreturn]] void rethrow_as_error();

/// Runs the body of a public function.
template <class Body>
decltype(auto) guarded(const Body& body) {
  try {
    return body();
  } catch (const std::exception&) {
    rethrow_as_error();
  }
}

/// `object`, unless it is null.
template <class Pointer>
const Pointer& live(const Pointer& object, std::string_view kind) {
  if (!object) throw Failure(Code::kInvalidValue, "this ", kind, " is empty, or was moved from");
  return object;
}

struct Access {
  static const core::SessionRef& core(const Session& session) { return session.state_->core; }
  static const auto& core(const Stream& stream) { return live(stream.stream_, "Stream"); }
  static core::Event& core(const Event& event) { return *live(event.event_, "Event"); }
  static core::Function& core(const Kernel& kernel) {
    live(kernel.module_, "Kernel");
    return *kernel.function_;
  }
  /// Null for an empty buffer.
  static const auto& core(const Buffer& buffer) { return buffer.allocation_; }

  static Stream make_stream(std::shared_ptr<core::Stream> inner) {
    Stream stream;
    stream.stream_ = std::move(inner);
    return stream;
  }

  static Kernel make_kernel(std::shared_ptr<core::Module> module, core::Function& function) {
    Kernel kernel;
    kernel.module_ = std::move(module);
    kernel.function_ = &function;
    return kernel;
  }

  static Buffer make_buffer(std::shared_ptr<core::Allocation> allocation) {
    Buffer buffer;
    if (allocation) buffer.span_ = {core::pointer_to(allocation->address), allocation->size};
    buffer.allocation_ = std::move(allocation);
    return buffer;
  }
};

}  // namespace detail

using detail::Access;
using detail::guarded;
using detail::live;

}  // namespace ctxbroker

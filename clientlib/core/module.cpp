#include "clientlib/core/module.hpp"

#include "ipc/image.hpp"

namespace ctxbroker::core {
namespace {

using Sizes = std::array<std::uint32_t, 3>;

void check_sizes(const Sizes& sizes, const Sizes& limits, std::string_view what) {
  for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
    if (sizes[axis] != 0 && sizes[axis] <= limits[axis]) continue;
    throw Failure(Code::kInvalidValue, "the ", what, "'s ", "xyz"[axis], " size is ", sizes[axis],
                  "; use 1 to ", limits[axis]);
  }
}

}  // namespace

void Function::launch(Stream& stream, const ipc::LaunchShape& shape, Bytes packed) const {
  stream.session().check_owns(*session, "the kernel");
  const ipc::Device& device = session->device();
  check_sizes(shape.grid, device.max_grid, "grid");
  check_sizes(shape.block, device.max_block, "block");
  const std::uint32_t threads = shape.block[0] * shape.block[1] * shape.block[2];
  if (threads > limits.max_block_threads) {
    throw Failure(
        threads > device.max_block_threads ? Code::kInvalidValue : Code::kLaunchOutOfResources,
        "a block of ", ipc::printable(name), " cannot have ", threads, " threads; the limit is ",
        limits.max_block_threads);
  }
  if (const std::uint32_t most = device.max_shared_bytes - limits.static_shared_bytes;
      shape.shared_bytes > most) {
    throw Failure(Code::kInvalidValue, ipc::printable(name), " can have at most ", most,
                  " bytes of dynamic shared memory");
  }
  stream.submit(ipc::Launch{id, shape}, packed);
}

Module::Module(SessionRef session, Bytes image) : session_(std::move(session)) {
  if (image.size() > ipc::kMaxImageBytes) {
    throw Failure(Code::kLimit, "a code image may have ", ipc::kMaxImageBytes >> 20, " MiB");
  }
  image = image.first(ipc::measure_image(image.data(), image.size()).size);
  Channel& channel = session_->channel;
  const auto calling = channel.lock_calls();
  for (std::size_t offset = 0; offset < image.size(); offset += ipc::kMaxInlineBytes) {
    channel.post(ipc::ImagePart{offset},
                 image.subspan(offset, std::min(ipc::kMaxInlineBytes, image.size() - offset)));
  }
  channel.call(ipc::ModuleLoad{id_});
}

Module::~Module() {
  session_->channel.quietly([&] {
    for (const auto& [name, variable] : globals_) session_->memory.forget(variable.address);
    session_->channel.post(ipc::ModuleUnload{id_});
  });
}

Function& Module::function(std::string_view name) {
  session_->channel.check();
  const std::lock_guard lock(mutex_);
  if (const auto known = functions_.find(name); known != functions_.end()) return known->second;
  Function function{session_.get(), session_->new_id(), std::string(name)};
  std::vector<std::byte> layout;
  function.limits =
      session_->channel.call(ipc::FunctionGet{id_, function.id}, ipc::text_bytes(name), &layout);
  for (Bytes rest = layout; !rest.empty();)
    function.parameters.push_back(ipc::take<ipc::Parameter>(rest));
  return functions_.emplace(name, std::move(function)).first->second;
}

ipc::Placement Module::global(std::string_view name) {
  session_->channel.check();
  const std::lock_guard lock(mutex_);
  if (const auto known = globals_.find(name); known != globals_.end()) return known->second;
  const ipc::Placement variable = session_->memory.place(
      [&] { return session_->channel.call(ipc::GlobalGet{id_}, ipc::text_bytes(name)); });
  globals_.emplace(name, variable);
  return variable;
}

}  // namespace ctxbroker::core

#include "clientlib/core/module.hpp"

#include "clientlib/api/access.hpp"
#include "ipc/nvidia/image.hpp"

namespace ctxbroker {

Module::Module(const Session& session, const Image& image) {
  guarded([&] {
    // With no host build, the host driver gets the other one, and says what it needs.
    const bool host = session.info().backend == Backend::kHost && !image.host.empty();
    ipc::Bytes bytes = host ? image.host : image.cuda;
    bytes = bytes.first(ipc::measure_image(bytes.data(), bytes.size()).size);
    core::Jit jit;
    module_ = std::make_shared<core::Module>(Access::core(session), std::span(&bytes, 1), jit);
  });
}

Module Module::from_ptx(const Session& session, std::string_view ptx) {
  return {session, {.cuda = ipc::text_bytes(ptx)}};
}

Module Module::from_file(const Session& session, const std::filesystem::path& path) {
  return guarded(
      [&] { return Module(session, {.cuda = ipc::text_bytes(core::read_image(path))}); });
}

Kernel Module::kernel(std::string_view name) const {
  return guarded(
      [&] { return Access::make_kernel(module_, live(module_, "Module")->function(name)); });
}

DeviceSpan Module::global(std::string_view name) const {
  return guarded([&] {
    const auto& module = live(module_, "Module");
    try {
      const ipc::Placement variable = module->global(name);
      return DeviceSpan{core::pointer_to(variable.address), variable.size};
    } catch (const Failure& failure) {
      // What NVIDIA's driver says of a kernel's name.
      if (failure.code() != Code::kInvalidValue) throw;
      throw Failure(Code::kNotFound, "the module has no variable '", ipc::printable(name), "'");
    }
  });
}

}  // namespace ctxbroker

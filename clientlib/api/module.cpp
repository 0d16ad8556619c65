#include "clientlib/core/module.hpp"

#include <fstream>

#include "clientlib/api/access.hpp"
#include "ipc/image.hpp"

namespace ctxbroker {
namespace {

std::string read_image(const std::filesystem::path& path) {
  std::error_code error;
  const std::uintmax_t size = std::filesystem::file_size(path, error);
  const std::string name = ipc::printable(path.native());
  if (error) throw Failure(Code::kNotFound, "cannot read ", name, ": ", error.message());
  if (size > ipc::kMaxImageBytes)
    throw Failure(Code::kLimit, name, " is too large for a code image");
  std::string image(size, '\0');
  if (!std::ifstream(path, std::ios::binary)
           .read(image.data(), static_cast<std::streamsize>(size))) {
    throw Failure(Code::kNotFound, "cannot read ", name, "; check its permissions");
  }
  return image;
}

}  // namespace

Module::Module(const Session& session, const Image& image) {
  guarded([&] {
    // With no host build, the host driver gets the other one, and says what it needs.
    const bool host = session.info().backend == Backend::kHost && !image.host.empty();
    module_ = std::make_shared<core::Module>(Access::core(session), host ? image.host : image.cuda);
  });
}

Module Module::from_ptx(const Session& session, std::string_view ptx) {
  return {session, {.cuda = ipc::text_bytes(ptx)}};
}

Module Module::from_file(const Session& session, const std::filesystem::path& path) {
  return guarded([&] { return Module(session, {.cuda = ipc::text_bytes(read_image(path))}); });
}

Kernel Module::kernel(std::string_view name) const {
  return guarded(
      [&] { return Access::make_kernel(module_, live(module_, "Module")->function(name)); });
}

DeviceSpan Module::global(std::string_view name) const {
  return guarded([&] {
    const ipc::Placement variable = live(module_, "Module")->global(name);
    return DeviceSpan{core::pointer_to(variable.address), variable.size};
  });
}

}  // namespace ctxbroker

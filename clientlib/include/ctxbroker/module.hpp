#pragma once

#include <cstddef>
#include <ctxbroker/buffer.hpp>
#include <filesystem>
#include <memory>
#include <span>
#include <string_view>

namespace ctxbroker {

namespace core {
class Module;
class Function;
}  // namespace core

/// Compiled kernels. CMake's ctxbroker_embed_kernels() makes one from a .cu file.
struct Image {
  std::span<const std::byte> cuda = {};  ///< A fatbin, a cubin or PTX text.
  std::span<const std::byte> host = {};  ///< The build for the host driver, if there is one.
};

/// A kernel, for Stream::launch(). Copied freely; keeps its module loaded.
class CTXBROKER_API Kernel {
 public:
  Kernel() = default;

 private:
  friend struct detail::Access;
  std::shared_ptr<core::Module> module_;
  core::Function* function_ = nullptr;
};

/// Loaded code, with `__device__` variables of its own. Copies share it. It is unloaded once the
/// last copy and the last Kernel are gone and the queued work has finished.
class CTXBROKER_API Module {
 public:
  Module() = default;
  /// The image may be freed on return. Throws kBadImage, with the compiler's message for PTX.
  Module(const Session& session, const Image& image);
  [[nodiscard]] static Module from_ptx(const Session& session, std::string_view ptx);
  /// Loads a fatbin, a cubin or PTX, or a host build on the host driver.
  [[nodiscard]] static Module from_file(const Session& session, const std::filesystem::path& path);

  /// Declare kernels `extern "C"`, or give the mangled name. Throws kNotFound.
  [[nodiscard]] Kernel kernel(std::string_view name) const;
  /// A `__device__` or `__constant__` variable, valid while the module is. Throws kNotFound.
  [[nodiscard]] DeviceSpan global(std::string_view name) const;

 private:
  std::shared_ptr<core::Module> module_;
};

}  // namespace ctxbroker

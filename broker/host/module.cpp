#include "broker/host/module.hpp"

#include <dlfcn.h>
#include <link.h>

#include "ipc/image.hpp"
#include "ipc/segment.hpp"

namespace ctxbroker::broker::host {
namespace {

/// dlopen takes an equal path for the same library, and descriptor numbers are reused. So each
/// path spells a serial number in redundant separators.
std::string unique_path(const ipc::Fd& file) {
  static std::atomic<std::uint64_t> serial = 1;
  std::string path = "/proc/self/fd/";
  for (std::uint64_t bits = serial++; bits != 0; bits >>= 1) path += (bits & 1) != 0 ? "./" : "/";
  return path + std::to_string(file.get());
}

class Module : public DriverModule {
 public:
  Module(Bytes image, Queues& queues) : queues_(queues) {
    const ipc::Fd file = ipc::create_shared_memory("ctxbroker-module", image.size());
    std::memcpy(ipc::Segment(file, image.size()).data(), image.data(), image.size());
    library_ = dlopen(unique_path(file).c_str(), RTLD_NOW | RTLD_LOCAL);
    if (library_ == nullptr) {
      throw Failure(Code::kInvalidImage, "cannot load the host build: ", ipc::printable(dlerror()));
    }
  }
  Module(const Module&) = delete;
  ~Module() override {
    queues_.drain();
    dlclose(library_);
  }

  std::unique_ptr<DriverFunction> function(const std::string& name) override {
    queues_.drain();
    auto function = std::make_unique<Function>();
    function->entry = reinterpret_cast<Function::Entry>(find("ctxbroker_run_" + name).address);
    const auto* layout =
        reinterpret_cast<const std::uint32_t*>(find("ctxbroker_layout_" + name).address);
    if (function->entry == nullptr || layout == nullptr) {
      throw Failure(Code::kNotFound, "the module has no kernel '", ipc::printable(name),
                    "'; a host build needs CTXBROKER_HOST_KERNEL after each");
    }
    function->limits.max_block_threads = kMaxBlockThreads;
    for (std::uint32_t i = 0; i < layout[0]; ++i) {
      function->parameters.push_back({static_cast<std::uint16_t>(layout[1 + 2 * i]),
                                      static_cast<std::uint16_t>(layout[2 + 2 * i])});
    }
    return function;
  }

  ipc::Placement global(const std::string& name) override {
    const ipc::Placement variable = find(name, STT_OBJECT);
    if (variable.address == 0) {
      throw Failure(Code::kNotFound, "the module has no variable '", ipc::printable(name), "'");
    }
    return variable;
  }

 private:
  /// A symbol of this library itself, not of those that it needs. The address is 0 if it has none.
  [[nodiscard]] ipc::Placement find(const std::string& name, int type = STT_NOTYPE) const {
    void* const address = dlsym(library_, name.c_str());
    Dl_info info{};
    void* symbol = nullptr;
    void* owner = nullptr;
    void* self = nullptr;
    if (address == nullptr || dladdr1(address, &info, &symbol, RTLD_DL_SYMENT) == 0 ||
        dladdr1(address, &info, &owner, RTLD_DL_LINKMAP) == 0 ||
        dlinfo(library_, RTLD_DI_LINKMAP, &self) != 0 || owner != self || symbol == nullptr) {
      return {};
    }
    const auto& entry = *static_cast<const ElfW(Sym)*>(symbol);
    if (type != STT_NOTYPE && ELF64_ST_TYPE(entry.st_info) != type) return {};
    return {reinterpret_cast<Address>(address), entry.st_size};
  }

  Queues& queues_;
  void* library_;
};

}  // namespace

std::unique_ptr<DriverModule> load_module(Bytes image, Queues& queues) {
  if (ipc::measure_image(image.data(), image.size()).kind != ipc::ImageKind::kHostLibrary) {
    throw Failure(Code::kInvalidImage, "the host driver runs only host builds of kernels; pass ",
                  "HOST to ctxbroker_embed_kernels(), or use a GPU");
  }
  queues.drain();
  return std::make_unique<Module>(image, queues);
}

}  // namespace ctxbroker::broker::host

#include "broker/driver/cuda/module.hpp"

#include "broker/driver/cuda/function.hpp"
#include "broker/driver/cuda/jit.hpp"
#include "ipc/nvidia/image.hpp"

namespace ctxbroker::broker::cuda {
namespace {

/// A CUmodule, or, if lazy, a CUlibrary: loading that does not wait for the GPU.
class Module : public DriverModule {
 public:
  Module(ModuleSource source, JitLog& log) : options_(source.options, !source.lazy) {
    const void* image = source.images[0].data();
    if (source.images.size() > 1) {
      // Nothing promises that the driver copies these.
      images_ = std::move(source.images);
      for (std::size_t i = 1; i < images_.size(); ++i) prelinked_.push_back(images_[i].data());
      prelinked_.push_back(nullptr);
      wrapper_ = {.version = 2, .fatbin = image, .prelinked = prelinked_.data()};
      image = &wrapper_;
    }
    options_.check(source.lazy ? api().cuLibraryLoadData(&library_, image, options_.options(),
                                                         options_.values(), options_.count(),
                                                         nullptr, nullptr, 0)
                               : api().cuModuleLoadDataEx(&module_, image, options_.count(),
                                                          options_.options(), options_.values()),
                   "load the module", log);
  }
  Module(const Module&) = delete;
  ~Module() override {
    if (library_ != nullptr) {
      api().cuLibraryUnload(library_);
    } else {
      api().cuModuleUnload(module_);
    }
  }

  std::vector<std::string> function_names() override {
    if (library_ != nullptr) check(api().cuLibraryGetModule(&module_, library_), "load the module");
    unsigned count = 0;
    check(api().cuModuleGetFunctionCount(&count, module_), "list the kernels");
    std::vector<CUfunction> functions(count);
    if (count > 0)
      check(api().cuModuleEnumerateFunctions(functions.data(), count, module_), "list the kernels");
    std::vector<std::string> names;
    for (CUfunction function : functions) {
      const char* name = nullptr;
      check(api().cuFuncGetName(&name, function), "list the kernels");
      names.emplace_back(name);
    }
    return names;
  }

  void find_function(const std::string& name) override {
    if (library_ != nullptr) {
      std::ignore = kernel(name);
    } else {
      std::ignore = handle_of(name);
    }
  }

  std::unique_ptr<DriverFunction> function(const std::string& name) override {
    return std::make_unique<Function>(handle_of(name));
  }

  ipc::Placement global(const std::string& name) override {
    CUdeviceptr address = 0;
    std::size_t size = 0;
    check_found(library_ != nullptr
                    ? api().cuLibraryGetGlobal(&address, &size, library_, name.c_str())
                    : api().cuModuleGetGlobal(&address, &size, module_, name.c_str()),
                "variable", name);
    return {address, size};
  }

 private:
  static void check_found(CUresult result, const char* kind, const std::string& name) {
    if (result == CUDA_ERROR_NOT_FOUND || name.empty()) {
      throw Failure(Code::kNotFound, "the module has no ", kind, " '", ipc::printable(name),
                    "'; declare it extern \"C\", or give its mangled name");
    }
    check(result, "look into the module");
  }

  [[nodiscard]] CUkernel kernel(const std::string& name) const {
    CUkernel found = nullptr;
    check_found(api().cuLibraryGetKernel(&found, library_, name.c_str()), "kernel", name);
    return found;
  }

  [[nodiscard]] CUfunction handle_of(const std::string& name) const {
    CUfunction found = nullptr;
    check_found(library_ != nullptr ? api().cuKernelGetFunction(&found, kernel(name))
                                    : api().cuModuleGetFunction(&found, module_, name.c_str()),
                "kernel", name);
    return found;
  }

  JitOptions options_;
  std::vector<std::vector<std::byte>> images_;
  std::vector<const void*> prelinked_;
  ipc::FatbinWrapper wrapper_;
  CUlibrary library_ = nullptr;
  CUmodule module_ = nullptr;
};

}  // namespace

std::unique_ptr<DriverModule> load_module(ModuleSource source, JitLog& log) {
  for (const std::vector<std::byte>& image : source.images) {
    const ipc::ImageKind kind = ipc::measure_image(image.data(), image.size()).kind;
    if (kind == ipc::ImageKind::kHostLibrary) {
      throw Failure(Code::kInvalidImage, "this code is for a CPU; give a fatbin, a cubin or PTX");
    }
    // The driver would take other bytes for a structure of its own, and follow pointers in it.
    if (kind == ipc::ImageKind::kText &&
        std::string_view(" \t\r\n/.#").find(static_cast<char>(image[0])) ==
            std::string_view::npos) {
      throw Failure(Code::kInvalidImage, "this is not a fatbin, a cubin or PTX");
    }
  }
  return std::make_unique<Module>(std::move(source), log);
}

}  // namespace ctxbroker::broker::cuda

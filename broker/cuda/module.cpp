#include "broker/cuda/module.hpp"

#include "ipc/image.hpp"

namespace ctxbroker::broker::cuda {
namespace {

class Module : public DriverModule {
 public:
  explicit Module(Bytes image) {
    std::array<char, 2048> log{};
    std::array options{CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
    std::array<void*, 2> values{log.data(), reinterpret_cast<void*>(log.size() - 1)};
    const CUresult result = api().cuModuleLoadDataEx(&handle_, image.data(), options.size(),
                                                     options.data(), values.data());
    if (result == CUDA_SUCCESS) return;
    const Failure failure = failure_of(result, "load the module");
    std::ranges::replace(log, '\n', ' ');
    throw Failure(failure.code(), failure.what(), log[0] != '\0' ? ": " : "",
                  ipc::printable(log.data(), log.size()));
  }
  Module(const Module&) = delete;
  ~Module() override { api().cuModuleUnload(handle_); }

  std::unique_ptr<DriverFunction> function(const std::string& name) override {
    CUfunction function = nullptr;
    check_found(api().cuModuleGetFunction(&function, handle_, name.c_str()), "kernel", name);
    return std::make_unique<Function>(function);
  }

  ipc::Placement global(const std::string& name) override {
    CUdeviceptr address = 0;
    std::size_t size = 0;
    check_found(api().cuModuleGetGlobal(&address, &size, handle_, name.c_str()), "variable", name);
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

  CUmodule handle_ = nullptr;
};

}  // namespace

Function::Function(CUfunction handle)
    : handle_(handle),
      max_shared_bytes_(attribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)) {
  limits = {attribute(CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK),
            attribute(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)};
  std::size_t offset = 0;
  std::size_t size = 0;
  while (api().cuFuncGetParamInfo(handle_, parameters.size(), &offset, &size) == CUDA_SUCCESS) {
    parameters.push_back({static_cast<std::uint16_t>(offset), static_cast<std::uint16_t>(size)});
  }
}

std::uint32_t Function::attribute(CUfunction_attribute which) const {
  int value = 0;
  check(api().cuFuncGetAttribute(&value, which, handle_), "read a kernel's attribute");
  return static_cast<std::uint32_t>(value);
}

CUfunction Function::prepare(std::uint32_t shared_bytes) {
  if (shared_bytes > max_shared_bytes_) {
    check(api().cuFuncSetAttribute(handle_, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                   static_cast<int>(shared_bytes)),
          "give a kernel that much shared memory");
    max_shared_bytes_ = shared_bytes;
  }
  return handle_;
}

std::unique_ptr<DriverModule> load_module(Bytes image) {
  const ipc::ImageKind kind = ipc::measure_image(image.data(), image.size()).kind;
  if (kind == ipc::ImageKind::kHostLibrary) {
    throw Failure(Code::kInvalidImage, "this code is for a CPU; give a fatbin, a cubin or PTX");
  }
  // The driver would take other bytes for a structure of its own, and follow pointers in it.
  if (const auto first = static_cast<char>(image[0]);
      kind == ipc::ImageKind::kText &&
      std::string_view(" \t\r\n/.#").find(first) == std::string_view::npos) {
    throw Failure(Code::kInvalidImage, "this is not a fatbin, a cubin or PTX");
  }
  return std::make_unique<Module>(image);
}

}  // namespace ctxbroker::broker::cuda

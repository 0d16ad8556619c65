#include "broker/driver/cuda/output/handlers.hpp"

#include "broker/base/log.hpp"
#include "broker/driver/cubin_attributes.hpp"
#include "broker/driver/cuda/function.hpp"
#include "broker/driver/cuda/jit.hpp"
#include "broker/driver/cuda/module.hpp"

namespace ctxbroker::broker::cuda {
namespace {

std::vector<std::byte> link_handlers() {
  const std::array options{ipc::JitOption{CU_JIT_MAX_REGISTERS, kernels::kHandlerRegisters}};
  const std::unique_ptr<DriverLinker> linker = make_linker(options);
  const Bytes image = kernels::output_handlers_image();
  JitLog log;
  linker->add(CU_JIT_INPUT_FATBINARY, {image.begin(), image.end()}, "", {}, log);
  std::vector<std::byte> cubin = linker->complete(log);
  cubin.emplace_back();
  return cubin;
}

/// A later compiler may build the handlers in a way that their callers cannot support.
void check_fit_for_any_caller(const ElfFile& elf) {
  for (const ElfFile::Section& section : elf.sections) {
    if (section.name.starts_with(".nv.constant") && !section.name.starts_with(".nv.constant0"))
      throw Failure(Code::kNotSupported, "the handlers have constants of their own");
    if (section.name != ".nv.info") continue;
    for (CubinAttribute attribute : attributes_in(section)) {
      const CubinAttribute::Id id = attribute.header.id;
      const bool registers = id == CubinAttribute::Id::kRegisters;
      if (!registers && id != CubinAttribute::Id::kFrameBytes) continue;
      const std::uint32_t used = ipc::take<CubinAttribute::OfFunction>(attribute.payload).value;
      if (used > (registers ? kernels::kHandlerRegisters : kernels::kHandlerStackBytes))
        throw Failure(Code::kNotSupported, "a handler needs ", used,
                      registers ? " registers" : " bytes of stack");
    }
  }
}

OutputHandlers locate(DriverModule& module) {
  constexpr std::string_view kAction = "find the handlers";
  const std::unique_ptr<DriverFunction> kernel = module.function("ctxbroker_locate_handlers");
  OutputHandlers handlers{};
  CUdeviceptr result = 0;
  check(api().cuMemAlloc(&result, sizeof handlers), kAction);
  const Lease memory = make_lease([result] { api().cuMemFree(result); });
  void* parameter = &result;
  check(api().cuLaunchKernel(static_cast<Function&>(*kernel).handle(), 1, 1, 1, 1, 1, 1, 0,
                             CU_STREAM_LEGACY, &parameter, nullptr),
        kAction);
  check(api().cuMemcpyDtoH(&handlers, result, sizeof handlers), kAction);
  return handlers;
}

}  // namespace

LoadedHandlers::LoadedHandlers() {
  try {
    source_.images.push_back(link_handlers());
    check_fit_for_any_caller(ElfFile(source_.images[0]));
    JitLog log;
    module_ = load_module(source_, log);
    module_->place();
    addresses_ = locate(*module_);
  } catch (const Failure& failure) {
    if (ipc::is_device_fault(failure.code())) throw;
    log(Severity::kWarning,
        "a device assert will fault the whole context, and printf will go to this log: ",
        failure.what());
  }
}

}  // namespace ctxbroker::broker::cuda

// JIT options, and the driver's calls for the linker.
#include "clientlib/cuda/code/jit.hpp"

#include <bit>

#include "clientlib/cuda/base/handles.hpp"
#include "clientlib/cuda/context/context.hpp"

namespace ctxbroker::cuda {
namespace {

struct Linker {
  explicit Linker(JitRequest given) : request(std::move(given)) {
    request.jit.call(session->channel, ipc::LinkCreate{id});
    request.jit.options.clear();
  }
  Linker(const Linker&) = delete;
  ~Linker() {
    session->channel.quietly([&] { session->channel.post(ipc::LinkDestroy{id}); });
  }

  core::SessionRef session = current().session();
  ipc::Id id = session->new_id();
  JitRequest request;
  std::vector<std::byte> cubin;
};

}  // namespace

JitRequest::JitRequest(unsigned count, const CUjit_option* options, void** values) {
  for (unsigned i = 0; i < count; ++i) {
    const CUjit_option option = list(options, count)[i];
    void*& value = list(values, count)[i];
    const auto number = static_cast<std::uint32_t>(address_of(value));
    Log& log = option <= CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES ? info_ : error_;
    if (ipc::is_plain_jit_option(option)) {
      jit.options.push_back({option, number});
    } else if (option == CU_JIT_WALL_TIME) {
      wall_time_ = &value;
    } else if (option == CU_JIT_INFO_LOG_BUFFER || option == CU_JIT_ERROR_LOG_BUFFER) {
      log.buffer = static_cast<char*>(value);
    } else if (option == CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES ||
               option == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES) {
      log.capacity = number;
      log.size = &value;
    } else {
      require(option < CU_JIT_NUM_OPTIONS, "there is no such JIT option");
      // The others list the names that are used, only so that the rest may be dropped.
      if (option == CU_JIT_GLOBAL_SYMBOL_COUNT && number > 0) refuse("CU_JIT_GLOBAL_SYMBOL_NAMES");
    }
  }
}

void JitRequest::write_outputs() {
  const auto write = [](const Log& log, const std::string& text) {
    if (log.buffer == nullptr || log.capacity == 0) return;
    const std::size_t size = text.copy(log.buffer, log.capacity - 1);
    log.buffer[size] = '\0';
    *log.size = reinterpret_cast<void*>(size);
  };
  write(info_, jit.info);
  write(error_, jit.error);
  if (wall_time_ == nullptr) return;
  const float milliseconds =
      std::chrono::duration<float, std::milli>(core::Clock::now() - start_).count();
  *wall_time_ = pointer_to(std::bit_cast<std::uint32_t>(milliseconds));
}

std::string read_file(const char* path) {
  try {
    return core::read_image(&at(path));
  } catch (const Failure& failure) {
    if (failure.code() != Code::kNotFound) throw;
    fail(CUDA_ERROR_FILE_NOT_FOUND, failure.what());
  }
}

CUresult cuLinkCreate_v2(unsigned count, CUjit_option* options, void** values, CUlinkState* state) {
  at(state);
  return give(state, handles<Linker>().add<CUlinkState>(
                         std::make_shared<Linker>(JitRequest(count, options, values))));
}

CUresult cuLinkAddData_v2(CUlinkState state, CUjitInputType type, void* data, std::size_t size,
                          const char* name, unsigned count, CUjit_option* options, void** values) {
  const auto linker = handles<Linker>().find(state);
  require(data != nullptr && size > 0, "the input is empty");
  const Bytes input(static_cast<const std::byte*>(data), size);
  const std::string_view label = std::string_view(name != nullptr ? name : "").substr(0, 4096);
  linker->request.jit.options = JitRequest(count, options, values).jit.options;
  core::Channel& channel = linker->session->channel;
  const auto calling = channel.lock_calls();
  channel.write_blob({&input, 1});
  linker->request.report([&](core::Jit& jit) {
    jit.call(channel, ipc::LinkAdd{linker->id, type, static_cast<std::uint32_t>(label.size())},
             label);
  });
  return kOk;
}

CUresult cuLinkAddFile_v2(CUlinkState state, CUjitInputType type, const char* path, unsigned count,
                          CUjit_option* options, void** values) {
  std::string input = read_file(path);
  const std::size_t size = input.size() + (type == CU_JIT_INPUT_PTX ? 1 : 0);
  return cuda::cuLinkAddData_v2(state, type, input.data(), size, path, count, options, values);
}

CUresult cuLinkComplete(CUlinkState state, void** cubin, std::size_t* size) {
  const auto linker = handles<Linker>().find(state);
  core::Channel& channel = linker->session->channel;
  const auto calling = channel.lock_calls();
  linker->request.report([&](core::Jit& jit) { jit.call(channel, ipc::LinkComplete{linker->id}); });
  linker->cubin = channel.read_blob();
  give_if_wanted(size, linker->cubin.size());
  give_if_wanted(cubin, linker->cubin.data());
  return kOk;
}

CUresult cuLinkDestroy(CUlinkState state) {
  handles<Linker>().remove(state);
  return kOk;
}

CUresult cuLinkCreate(unsigned count, CUjit_option* options, void** values, CUlinkState* state) {
  return cuda::cuLinkCreate_v2(count, options, values, state);
}

CUresult cuLinkAddData(CUlinkState state, CUjitInputType type, void* data, std::size_t size,
                       const char* name, unsigned count, CUjit_option* options, void** values) {
  return cuda::cuLinkAddData_v2(state, type, data, size, name, count, options, values);
}

CUresult cuLinkAddFile(CUlinkState state, CUjitInputType type, const char* path, unsigned count,
                       CUjit_option* options, void** values) {
  return cuda::cuLinkAddFile_v2(state, type, path, count, options, values);
}

}  // namespace ctxbroker::cuda

#include "broker/driver/cuda/jit.hpp"

#include "ipc/nvidia/image.hpp"

namespace ctxbroker::broker::cuda {
namespace {

constexpr std::size_t kLogBytes = 24 << 10;

class Linker : public DriverLinker {
 public:
  explicit Linker(std::span<const ipc::JitOption> options) : options_(options, true) {
    check(api().cuLinkCreate(options_.count(), options_.options(), options_.values(), &state_),
          "start the linker");
  }
  Linker(const Linker&) = delete;
  ~Linker() override { api().cuLinkDestroy(state_); }

  void add(std::uint32_t input_type, std::vector<std::byte> input, const std::string& name,
           std::span<const ipc::JitOption> options, JitLog& log) override {
    if (input_type >= CU_JIT_NUM_INPUT_TYPES)
      throw Failure(Code::kInvalidValue, "there is no such type of input");
    const std::size_t size = input.size();
    std::ignore = ipc::measure_image(input.data(), size);
    input.emplace_back();
    JitOptions own(options, false);
    options_.check(
        api().cuLinkAddData(state_, static_cast<CUjitInputType>(input_type), input.data(), size,
                            name.c_str(), own.count(), own.options(), own.values()),
        "add to the link", log);
  }

  std::vector<std::byte> complete(JitLog& log) override {
    void* cubin = nullptr;
    std::size_t size = 0;
    options_.check(api().cuLinkComplete(state_, &cubin, &size), "link", log);
    return {static_cast<std::byte*>(cubin), static_cast<std::byte*>(cubin) + size};
  }

 private:
  JitOptions options_;
  CUlinkState state_ = nullptr;
};

}  // namespace

JitOptions::JitOptions(std::span<const ipc::JitOption> options, bool with_logs) {
  const auto add = [&](std::uint32_t option, std::uintptr_t value) {
    options_.push_back(static_cast<CUjit_option>(option));
    values_.push_back(reinterpret_cast<void*>(value));
  };
  for (const auto [option, value] : options) {
    if (!ipc::is_plain_jit_option(option))
      throw Failure(Code::kInvalidValue, "there is no JIT option ", option);
    add(option, value);
  }
  if (!with_logs) return;
  info_.resize(kLogBytes + 1);
  error_.resize(kLogBytes + 1);
  add(CU_JIT_INFO_LOG_BUFFER, reinterpret_cast<std::uintptr_t>(info_.data()));
  add(CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES, kLogBytes);
  add(CU_JIT_ERROR_LOG_BUFFER, reinterpret_cast<std::uintptr_t>(error_.data()));
  add(CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES, kLogBytes);
}

void JitOptions::check(CUresult result, std::string_view action, JitLog& log) const {
  if (!info_.empty()) log = {info_.data(), error_.data()};
  cuda::check(result, action);
}

std::unique_ptr<DriverLinker> make_linker(std::span<const ipc::JitOption> options) {
  return std::make_unique<Linker>(options);
}

}  // namespace ctxbroker::broker::cuda

#pragma once

#include <gmock/gmock.h>

#include <ctxbroker/module.hpp>

#include "broker/image/code_cache.hpp"

namespace ctxbroker::broker {

/// The driver, and how its code is made.
enum class Setting { kHost, kGpu, kGpuLinked };

/// A real driver with a code cache. Without a GPU, the settings that need one are skipped.
class DriverFixture : public testing::TestWithParam<Setting> {
 public:
  static constexpr std::array kSettings{Setting::kHost, Setting::kGpu, Setting::kGpuLinked};
  static std::string name_of(const testing::TestParamInfo<Setting>& setting);

 protected:
  static constexpr std::size_t kPinnedBytes = 1 << 20;

  void SetUp() override;

  [[nodiscard]] static bool on_gpu() { return GetParam() != Setting::kHost; }
  /// `unlinked` is the same source, compiled with -rdc.
  [[nodiscard]] CodeCache::Use add(const Image& whole, const Image& unlinked);
  [[nodiscard]] static std::unique_ptr<DriverFunction> kernel(LoadedImage& image,
                                                              const std::string& name,
                                                              KernelOutput* output);
  /// Pinned memory, which starts as zeros.
  template <class T>
  [[nodiscard]] T* pinned() const {
    return static_cast<T*>(pinned_);
  }
  static void finish(DriverStream& stream);

  template <class... Arguments>
  [[nodiscard]] static KernelLaunch work(DriverFunction& function, std::array<unsigned, 2> sizes,
                                         const Arguments&... arguments) {
    KernelLaunch launch{&function,
                        {.grid = {sizes[0], 1, 1}, .block = {sizes[1], 1, 1}},
                        std::vector<std::byte>(ipc::packed_size(function.parameters))};
    EXPECT_EQ(function.parameters.size(), sizeof...(arguments));
    [[maybe_unused]] std::size_t next = 0;
    (std::ranges::copy(ipc::bytes_of(arguments),
                       &launch.parameters.at(function.parameters.at(next++).offset)),
     ...);
    return launch;
  }

  /// `sizes` are the blocks, and the threads of each.
  template <class... Arguments>
  static void launch(DriverStream& stream, DriverFunction& function, std::array<unsigned, 2> sizes,
                     const Arguments&... arguments) {
    const KernelLaunch packed = work(function, sizes, arguments...);
    stream.launch(function, packed.shape, packed.parameters);
  }

  std::unique_ptr<Driver> driver;
  DrainCoordinator coordinator;
  std::unique_ptr<DeferredRelease> deferred;
  std::unique_ptr<CodeCache> cache;
  JitLog log;

 private:
  void* pinned_ = nullptr;
  Lease pin_;
};

}  // namespace ctxbroker::broker

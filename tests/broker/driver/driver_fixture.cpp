#include "tests/broker/driver/driver_fixture.hpp"

#include <sys/mman.h>

#include "broker/driver/cuda/driver.hpp"
#include "broker/driver/host/driver.hpp"
#include "tests/support/process.hpp"

namespace ctxbroker::broker {

std::string DriverFixture::name_of(const testing::TestParamInfo<Setting>& setting) {
  // The command that runs the GPU tests selects them by "/cuda".
  return std::array{"host", "cuda", "cuda_linked"}.at(static_cast<std::size_t>(setting.param));
}

void DriverFixture::SetUp() {
  try {
    driver = on_gpu() ? cuda::open_driver(cuda::find_gpu("0")) : host::open_driver();
  } catch (const Failure& failure) {
    if (failure.code() != Code::kNoDevice) throw;
    GTEST_SKIP() << "no GPU";
  }
  deferred = std::make_unique<DeferredRelease>(*driver, coordinator);
  cache = std::make_unique<CodeCache>(*driver, coordinator, *deferred, CodeCache::Bounds{});
  pinned_ = mmap(nullptr, kPinnedBytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  pin_ = make_lease([memory = pinned_, pin = driver->pin(reinterpret_cast<Address>(pinned_),
                                                         kPinnedBytes)]() mutable {
    pin.reset();
    munmap(memory, kPinnedBytes);
  });
}

CodeCache::Use DriverFixture::add(const Image& whole, const Image& unlinked) {
  if (GetParam() != Setting::kGpuLinked)
    return cache->add(on_gpu() ? whole.cuda : whole.host, {}, log);
  constexpr std::uint32_t kFatbinInput = 2;
  const std::unique_ptr<DriverLinker> linker = driver->create_linker({});
  linker->add(kFatbinInput, {unlinked.cuda.begin(), unlinked.cuda.end()}, "", {}, log);
  return cache->add(linker->complete(log), {}, log);
}

std::unique_ptr<DriverFunction> DriverFixture::kernel(LoadedImage& image, const std::string& name,
                                                      KernelOutput* output) {
  image.load_kernel(name, {});
  const std::unique_ptr<DriverFunction> function = image.kernel(name)->copy();
  function->output = output;
  function->check_launch({.grid = {1, 1, 1}, .block = {1, 1, 1}}, true);
  return function->copy();
}

void DriverFixture::finish(DriverStream& stream) {
  ASSERT_TRUE(test::eventually([&] { return stream.idle(); }));
}

}  // namespace ctxbroker::broker

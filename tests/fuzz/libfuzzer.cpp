// libFuzzer's entry points. $CTXBROKER_FUZZ_TARGET names the target, and $CTXBROKER_FUZZ_SEEDS a
// folder to write its seeds to.
#include <cstdlib>
#include <fstream>

#include "tests/fuzz/fuzz.hpp"

namespace {

using namespace ctxbroker;

const fuzz::Target* target = nullptr;

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerInitialize(int* /*count*/, char*** /*arguments*/) {
  const char* const name = std::getenv("CTXBROKER_FUZZ_TARGET");
  for (const fuzz::Target* known : fuzz::kTargets) {
    if (name != nullptr && known->name == name) target = known;
  }
  fuzz::expect(target != nullptr, "$CTXBROKER_FUZZ_TARGET names a target");
  if (const char* const folder = std::getenv("CTXBROKER_FUZZ_SEEDS")) {
    int number = 0;
    for (const fuzz::Blob& seed : target->seeds()) {
      std::ofstream(ipc::text(folder, "/seed-", ++number), std::ios::binary) << ipc::as_text(seed);
    }
  }
  return 0;
}

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::byte* data, std::size_t size) {
  target->run({data, size});
  return 0;
}

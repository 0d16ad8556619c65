// samples.cu as nvcc builds it. CMakeLists.txt has the options.
#pragma once

#include "ipc/base/bytes.hpp"

#define CTXBROKER_SAMPLE(name)                                               \
  extern "C" const std::byte sample_##name##_begin[], sample_##name##_end[]; \
  inline const ipc::Bytes name(sample_##name##_begin, sample_##name##_end)

namespace ctxbroker::test::samples {

// Fatbins.
CTXBROKER_SAMPLE(zstd);
CTXBROKER_SAMPLE(lz4);
CTXBROKER_SAMPLE(unpacked);
// Cubins for sm_90.
CTXBROKER_SAMPLE(plain);
CTXBROKER_SAMPLE(one_byte);
CTXBROKER_SAMPLE(constant);
CTXBROKER_SAMPLE(static_local);
CTXBROKER_SAMPLE(relocatable);
CTXBROKER_SAMPLE(linked);
CTXBROKER_SAMPLE(pointers);
CTXBROKER_SAMPLE(managed);
CTXBROKER_SAMPLE(constant_address);
CTXBROKER_SAMPLE(function_number);
CTXBROKER_SAMPLE(function_address);
CTXBROKER_SAMPLE(device_launch);
// Cubins for other GPUs.
CTXBROKER_SAMPLE(pointers_sm75);
CTXBROKER_SAMPLE(pointers_sm120);

}  // namespace ctxbroker::test::samples

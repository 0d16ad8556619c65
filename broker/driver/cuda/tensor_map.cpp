#include "broker/driver/cuda/tensor_map.hpp"

#include <bit>

#include "broker/driver/cuda/api.hpp"

namespace ctxbroker::broker::cuda {

ipc::TensorMap encode_tensor_map(const ipc::TensorMapEncode& given) {
  using enum ipc::TensorMapEncode::Kind;
  if (given.rank > ipc::TensorMapEncode::kMaxRank) {
    throw ipc::Failure(ipc::Code::kInvalidValue, "a tensor map has too many dimensions");
  }
  auto map = std::bit_cast<CUtensorMap>(given.old);
  void* const address = reinterpret_cast<void*>(given.address);
  const auto type = static_cast<CUtensorMapDataType>(given.type);
  const auto interleave = static_cast<CUtensorMapInterleave>(given.interleave);
  const auto swizzle = static_cast<CUtensorMapSwizzle>(given.swizzle);
  const auto promotion = static_cast<CUtensorMapL2promotion>(given.promotion);
  const auto fill = static_cast<CUtensorMapFloatOOBfill>(given.fill);
  const auto encode = [&](auto function, auto... middle) {
    return function(&map, type, given.rank, address, given.sizes.data(), given.strides.data(),
                    middle..., swizzle, promotion, fill);
  };
  CUresult result = CUDA_ERROR_INVALID_VALUE;
  switch (given.kind) {
    case kTiled:
      result = encode(api().cuTensorMapEncodeTiled, given.box.data(), given.element_strides.data(),
                      interleave);
      break;
    case kIm2col:
      result = encode(api().cuTensorMapEncodeIm2col, given.lower.data(), given.upper.data(),
                      given.channels, given.pixels, given.element_strides.data(), interleave);
      break;
    case kIm2colWide:
      result = encode(api().cuTensorMapEncodeIm2colWide, given.lower[0], given.upper[0],
                      given.channels, given.pixels, given.element_strides.data(), interleave,
                      static_cast<CUtensorMapIm2ColWideMode>(given.wide_mode));
      break;
    case kReplaceAddress:
      result = api().cuTensorMapReplaceAddress(&map, address);
      break;
  }
  check(result, "encode the tensor map");
  return std::bit_cast<ipc::TensorMap>(map);
}

}  // namespace ctxbroker::broker::cuda

// The driver's calls for tensor maps. The broker encodes them, and each thread keeps its latest.
#include "clientlib/cuda/context/context.hpp"

namespace ctxbroker::cuda {
namespace {

using Encode = ipc::TensorMapEncode;

template <class T, std::size_t N>
void take(std::array<T, N>& to, const T* from, std::uint32_t count) {
  std::ranges::copy(list(from, count), to.begin());
}

Encode describe(Encode::Kind kind, CUtensorMapDataType type, cuuint32_t rank, const void* address,
                const cuuint64_t* sizes, const cuuint64_t* strides,
                const cuuint32_t* element_strides, CUtensorMapInterleave interleave,
                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
                CUtensorMapFloatOOBfill fill) {
  require(rank >= (kind == Encode::Kind::kTiled ? 1 : 3) && rank <= Encode::kMaxRank,
          "a tensor map cannot have this rank");
  Encode description{.address = address_of(address),
                     .kind = kind,
                     .rank = rank,
                     .type = type,
                     .interleave = interleave,
                     .swizzle = swizzle,
                     .promotion = promotion,
                     .fill = fill};
  take(description.sizes, sizes, rank);
  take(description.strides, strides, rank - 1);
  take(description.element_strides, element_strides, rank);
  return description;
}

CUresult encode(CUtensorMap* map, const Encode& description) {
  constexpr std::size_t kRemembered = 4096;
  const Context& context = current();
  require(map != nullptr, "the tensor map is null");  // The driver takes any alignment.
  context.session()->deferred.touch(description.address);
  auto& known = per_thread<std::map<std::pair<CUdevice, Encode>, ipc::TensorMap>>();
  auto found = known.find({context.device, description});
  if (found == known.end()) {
    if (known.size() >= kRemembered) known.clear();
    found = known
                .emplace(std::pair(context.device, description),
                         context.session()->channel.call(description))
                .first;
  }
  std::memcpy(static_cast<void*>(map), found->second.data(), found->second.size());
  return kOk;
}

}  // namespace

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* address, const cuuint64_t* sizes, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* element_strides,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  Encode description = describe(Encode::Kind::kTiled, type, rank, address, sizes, strides,
                                element_strides, interleave, swizzle, promotion, fill);
  take(description.box, box, rank);
  return encode(map, description);
}

CUresult cuTensorMapEncodeIm2col(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                 void* address, const cuuint64_t* sizes, const cuuint64_t* strides,
                                 const int* lower, const int* upper, cuuint32_t channels,
                                 cuuint32_t pixels, const cuuint32_t* element_strides,
                                 CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                 CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  Encode description = describe(Encode::Kind::kIm2col, type, rank, address, sizes, strides,
                                element_strides, interleave, swizzle, promotion, fill);
  take(description.lower, lower, rank - 2);
  take(description.upper, upper, rank - 2);
  description.channels = channels;
  description.pixels = pixels;
  return encode(map, description);
}

CUresult cuTensorMapEncodeIm2colWide(
    CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
    const cuuint64_t* sizes, const cuuint64_t* strides, int lower, int upper, cuuint32_t channels,
    cuuint32_t pixels, const cuuint32_t* element_strides, CUtensorMapInterleave interleave,
    CUtensorMapIm2ColWideMode mode, CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
    CUtensorMapFloatOOBfill fill) {
  Encode description = describe(Encode::Kind::kIm2colWide, type, rank, address, sizes, strides,
                                element_strides, interleave, swizzle, promotion, fill);
  description.lower[0] = lower;
  description.upper[0] = upper;
  description.channels = channels;
  description.pixels = pixels;
  description.wide_mode = mode;
  return encode(map, description);
}

CUresult cuTensorMapReplaceAddress(CUtensorMap* map, void* address) {
  Encode description{.address = address_of(address), .kind = Encode::Kind::kReplaceAddress};
  std::memcpy(description.old.data(), &at(reinterpret_cast<std::byte*>(map)),
              description.old.size());
  return encode(map, description);
}

}  // namespace ctxbroker::cuda

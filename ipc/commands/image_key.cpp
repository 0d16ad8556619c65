#define XXH_INLINE_ALL
#include <xxhash.h>

#include "ipc/commands/modules.hpp"

namespace ctxbroker::ipc {

// XXH3 guards against accidents alone, which is enough among the processes of one user.
ImageKey key_of_image(std::span<const Bytes> images, std::span<const JitOption> options) {
  XXH3_state_t state{};
  XXH3_128bits_reset(&state);
  const auto add = [&](Bytes bytes) { XXH3_128bits_update(&state, bytes.data(), bytes.size()); };
  add(bytes_of(options.size()));
  add(std::as_bytes(options));
  std::ranges::for_each(images, add);
  const XXH128_hash_t hash = XXH3_128bits_digest(&state);
  return {hash.low64, hash.high64};
}

}  // namespace ctxbroker::ipc

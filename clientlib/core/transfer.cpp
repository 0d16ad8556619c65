#include "clientlib/core/transfer.hpp"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace ctxbroker::core {
namespace {

/// A download of this size will not stay in the CPU's caches anyway.
constexpr std::size_t kUncachedBytes = 8 << 20;

/// As memcpy, but it does not read the target into the cache first. memcpy does that too, but only
/// for pieces much larger than a chunk.
void copy_past_cache(std::span<std::byte> to, const std::byte* from) {
  std::size_t done = 0;
#ifdef __SSE2__
  done = std::min(to.size(), -address_of(to.data()) % 64);
  std::memcpy(to.data(), from, done);
  for (; done + 64 <= to.size(); done += 64) {
    __builtin_prefetch(from + done + 1024);
    for (std::size_t at = done; at < done + 64; at += sizeof(__m128i)) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(&to[at]),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at)));
    }
  }
  _mm_sfence();
#endif
  std::memcpy(to.data() + done, from + done, to.size() - done);
}

/// Carries pageable memory through pinned chunks, so that the CPU copies one while the GPU copies
/// another.
class Staging {
 public:
  static constexpr std::uint64_t kChunkBytes = 512 << 10;

  Staging(Stream& stream, std::uint64_t size) : session_(stream.session()), size_(size) {
    session_.progress.check_not_stalled(stream.end());
    memory_ = session_.pinned.allocate(std::min(size_, kSlots * kChunkBytes));
  }
  Staging(const Staging&) = delete;
  /// After a failure a copy may still be queued. Then the memory stays out of the pool.
  ~Staging() {
    session_.channel.quietly([&] {
      const auto idle = [&](Point point) { return session_.progress.known_reached(point); };
      if (std::ranges::all_of(in_use_until_, idle)) {
        session_.pinned.free(memory_);
      }
    });
  }

  /// Calls `start(staged, offset, size)`, which returns the Point of its copy, for each chunk.
  /// Calls `finish` in the same way once that copy is done.
  template <class Start, class Finish>
  void run(const Start& start, const Finish& finish) {
    const std::uint64_t chunks = (size_ + kChunkBytes - 1) / kChunkBytes;
    const auto on_chunk = [&](const auto& step, std::uint64_t chunk) {
      const std::uint64_t offset = chunk * kChunkBytes;
      return step(memory_ + chunk % kSlots * kChunkBytes, offset,
                  std::min(kChunkBytes, size_ - offset));
    };
    for (std::uint64_t started = 0, finished = 0; finished < chunks;) {
      if (started < chunks && started < finished + kSlots) {
        const Point end = in_use_until_[started % kSlots] = on_chunk(start, started);
        if (++started < chunks) session_.channel.post(ipc::Watch{end.position, end.slot});
      } else {
        session_.progress.wait(in_use_until_[finished % kSlots]);
        on_chunk(finish, finished++);
      }
    }
  }

 private:
  static constexpr std::uint64_t kSlots = 4;

  Session& session_;
  std::uint64_t size_;
  Address memory_ = 0;
  std::array<Point, kSlots> in_use_until_;
};

void check_host_memory(Session& session, Bytes bytes) {
  const Address address = address_of(bytes.data());
  if (address == 0 || session.memory.is_reserved(address) || session.memory.contains(address, 1)) {
    throw Failure(Code::kInvalidValue, ipc::hex(address), " is not host memory");
  }
}

/// Carries as many rows at a time as fit in a chunk. Exactly one end is pageable.
void stage_box(Stream& stream, const ipc::Box& box, bool uploads) {
  const std::uint64_t batch = std::max<std::uint64_t>(1, Staging::kChunkBytes / box.width);
  for (std::uint64_t z = 0; z < box.depth; ++z) {
    for (std::uint64_t y = 0; y < box.height; y += batch) {
      const ipc::Pitched to{box.to.row(y, z), box.to.pitch};
      const ipc::Pitched from{box.from.row(y, z), box.from.pitch};
      const std::uint64_t rows = std::min(batch, box.height - y);
      if (rows == 1) {
        copy_any(stream, {to, from, box.width, 1, 1});
        continue;
      }
      Staging(stream, rows * box.width)
          .run(
              [&](Address staged, std::uint64_t, std::uint64_t) {
                const ipc::Box in{{staged, box.width}, from, box.width, rows, 1};
                if (!uploads) return stream.submit(ipc::CopyBox{in});
                ipc::copy_on_host(in);
                return stream.submit(ipc::CopyBox{{to, in.to, box.width, rows, 1}});
              },
              [&](Address staged, std::uint64_t, std::uint64_t) {
                if (!uploads) ipc::copy_on_host({to, {staged, box.width}, box.width, rows, 1});
              });
    }
  }
}

}  // namespace

void copy(Stream& stream, Address to, Address from, std::uint64_t size) {
  stream.session().check_target(to, size, "the target");
  stream.session().check_memory(from, size, "the source");
  if (size > 0) stream.submit(ipc::Copy{to, from, size});
}

void upload(Stream& stream, Address to, Bytes from) {
  Session& session = stream.session();
  if (session.pinned.contains(address_of(from.data()), from.size())) {
    copy(stream, to, address_of(from.data()), from.size());
    return;
  }
  session.check_target(to, from.size(), "the target");
  check_host_memory(session, from);
  if (from.size() <= ipc::kMaxInlineBytes && !session.pinned.contains(to, 1)) {
    session.deferred.touch_all_in(from);
    stream.submit(ipc::Write{to}, from);
    return;
  }
  Staging(stream, from.size())
      .run(
          [&](Address staged, std::uint64_t offset, std::uint64_t size) {
            std::memcpy(pointer_to(staged), &from[offset], size);
            return stream.submit(ipc::Copy{to + offset, staged, size});
          },
          [](Address, std::uint64_t, std::uint64_t) {});
}

void download(Stream& stream, std::span<std::byte> to, Address from) {
  Session& session = stream.session();
  if (session.pinned.contains(address_of(to.data()), to.size())) {
    copy(stream, address_of(to.data()), from, to.size());
    return;
  }
  session.check_memory(from, to.size(), "the source");
  check_host_memory(session, to);
  Staging(stream, to.size())
      .run(
          [&](Address staged, std::uint64_t offset, std::uint64_t size) {
            return stream.submit(ipc::Copy{staged, from + offset, size});
          },
          [&](Address staged, std::uint64_t offset, std::uint64_t size) {
            if (to.size() < kUncachedBytes) {
              std::memcpy(&to[offset], pointer_to(staged), size);
            } else {
              copy_past_cache(to.subspan(offset, size), pointer_to(staged));
            }
          });
}

bool is_pageable(Session& session, Address address) {
  return !session.memory.contains(address, 1) && !session.pinned.contains(address, 1) &&
         !session.memory.is_reserved(address);
}

void copy_any(Stream& stream, const ipc::Box& box, bool waits) {
  Session& session = stream.session();
  const std::uint64_t to_bytes = ipc::extent_bytes(box, box.to);
  const std::uint64_t from_bytes = ipc::extent_bytes(box, box.from);
  if (to_bytes == 0) return;
  if (box.to.address == 0 || box.from.address == 0)
    throw Failure(Code::kInvalidValue, "a copy has a null pointer");
  const bool to_pageable = is_pageable(session, box.to.address);
  const bool from_pageable = is_pageable(session, box.from.address);
  if (!to_pageable) session.check_target(box.to.address, to_bytes, "the target");
  if (!from_pageable) session.check_memory(box.from.address, from_bytes, "the source");
  const bool dense = std::max(to_bytes, from_bytes) == box.width * box.height * box.depth;
  const auto on_host = [&](const ipc::Pitched& end) {
    return session.pinned.contains(end.address, 1);
  };

  if (!to_pageable && !from_pageable && (!waits || !on_host(box.to) || !on_host(box.from))) {
    if (dense) {
      stream.submit(ipc::Copy{box.to.address, box.from.address, to_bytes});
    } else {
      stream.submit(ipc::CopyBox{box});
    }
  } else if ((to_pageable || on_host(box.to)) && (from_pageable || on_host(box.from))) {
    stream.synchronize();
    ipc::copy_on_host(box);
  } else if (dense && from_pageable) {
    upload(stream, box.to.address, {pointer_to(box.from.address), from_bytes});
  } else if (dense) {
    download(stream, {pointer_to(box.to.address), to_bytes}, box.from.address);
  } else {
    stage_box(stream, box, from_pageable);
  }
}

void fill(Stream& stream, Address to, std::uint64_t size, std::uint64_t value,
          std::uint64_t width) {
  const ipc::Fill command{to, size / width, value, static_cast<std::uint32_t>(width)};
  if (ipc::extent_bytes(command) != size) {
    throw Failure(Code::kInvalidValue, "to fill with a value of ", width,
                  " bytes, the size must be a multiple of ", width);
  }
  stream.session().check_target(to, size, "the target");
  if (size > 0) stream.submit(command);
}

}  // namespace ctxbroker::core

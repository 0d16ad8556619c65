#include "clientlib/core/transfer.hpp"

#include <bit>

namespace ctxbroker::core {
namespace {

/// Carries pageable memory through pinned chunks, so that the CPU copies one while the GPU copies
/// another.
class Staging {
 public:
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
        session_.pinned.free(memory_, std::min(size_, kSlots * kChunkBytes));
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
  static constexpr std::uint64_t kChunkBytes = 512 << 10;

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

}  // namespace

void copy(Stream& stream, Address to, Address from, std::uint64_t size) {
  stream.session().check_memory(to, size, "the target");
  stream.session().check_memory(from, size, "the source");
  if (size > 0) stream.submit(ipc::Copy{to, from, size});
}

void upload(Stream& stream, Address to, Bytes from) {
  Session& session = stream.session();
  if (session.pinned.contains(address_of(from.data()), from.size())) {
    copy(stream, to, address_of(from.data()), from.size());
    return;
  }
  session.check_memory(to, from.size(), "the target");
  check_host_memory(session, from);
  if (from.size() <= ipc::kMaxInlineBytes && !session.pinned.contains(to, 1)) {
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
            std::memcpy(&to[offset], pointer_to(staged), size);
          });
}

void fill(Stream& stream, Address to, std::uint64_t size, std::uint64_t value,
          std::uint64_t width) {
  if (!std::has_single_bit(width) || width > 8) {
    throw Failure(Code::kInvalidValue, "cannot fill with a value of ", width,
                  " bytes; use 1, 2, 4 or 8");
  }
  if ((to | size) % width != 0) {
    throw Failure(Code::kInvalidValue, "to fill with a value of ", width,
                  " bytes, the address and the size must be multiples of ", width);
  }
  stream.session().check_memory(to, size, "the target");
  if (size > 0)
    stream.submit(ipc::Fill{to, size / width, value, static_cast<std::uint32_t>(width)});
}

}  // namespace ctxbroker::core

#include "broker/image/fatbin.hpp"

#include <lz4.h>
#include <zstd.h>

#include <climits>
#include <tuple>

#include "ipc/nvidia/image.hpp"

namespace ctxbroker::broker {
namespace {

using ipc::Bytes;
using ipc::Code;
using ipc::Failure;

struct EntryHeader {
  enum Kind : std::uint16_t { kPtx = 1, kCubin = 2 };
  enum Flag : std::uint64_t {
    kLz4 = 0x2000,
    kZstd = 0x8000,
    kOnlyThisArchitecture = 0x100000,  // As sm_90a.
    kOnlyThisFamily = 0x200000,        // As sm_100f.
  };

  ipc::FatbinEntry extent;
  std::uint32_t packed_bytes, options_offset;
  std::uint16_t minor_version, major_version;
  std::uint32_t architecture;
  std::uint32_t name_offset, name_bytes;
  std::uint64_t flags, reserved, unpacked_bytes;
};
static_assert(sizeof(EntryHeader) == 64);

struct Entry {
  EntryHeader header;
  Bytes payload;
};

/// Throws kProtocol if the entries do not fill the fatbin.
std::vector<Entry> entries_of(Bytes fatbin) {
  Bytes rest = fatbin;
  const auto header = ipc::take<ipc::FatbinHeader>(rest);
  std::ignore = ipc::take_bytes(fatbin, header.header_size);
  std::vector<Entry> entries;
  for (rest = ipc::take_bytes(fatbin, header.payload_size); !rest.empty();) {
    Bytes start = rest;
    const auto entry = ipc::take<EntryHeader>(start);
    if (entry.extent.header_size < sizeof entry) throw Failure(Code::kProtocol, "a short header");
    std::ignore = ipc::take_bytes(rest, entry.extent.header_size);
    entries.push_back({entry, ipc::take_bytes(rest, entry.extent.payload_size)});
  }
  return entries;
}

/// Higher is better. 0 if the entry cannot run on the GPU.
std::uint32_t fitness(const EntryHeader& entry, std::uint32_t gpu) {
  const std::uint32_t built_for = entry.architecture;
  const bool exact = (entry.flags & EntryHeader::kOnlyThisArchitecture) != 0;
  const bool family = (entry.flags & EntryHeader::kOnlyThisFamily) != 0;
  const bool same_major = built_for / 10 == gpu / 10;
  if (built_for > gpu || (exact && built_for != gpu) ||
      (!same_major && (family || entry.extent.kind != EntryHeader::kPtx)))
    return 0;
  return 3 * built_for + (exact ? 3 : family ? 2 : 1);
}

/// Empty if the entry is corrupt.
std::vector<std::byte> unpack(const Entry& entry, std::size_t most_bytes) {
  const EntryHeader& header = entry.header;
  if ((header.flags & (EntryHeader::kLz4 | EntryHeader::kZstd)) == 0)
    return {entry.payload.begin(), entry.payload.end()};
  if (header.unpacked_bytes > std::min<std::size_t>(most_bytes, INT_MAX)) {
    throw Failure(Code::kLimit, "the code image unpacks to ", header.unpacked_bytes >> 20,
                  " MiB, and the limit is ", most_bytes >> 20, "; split it into several modules");
  }
  if (header.packed_bytes > std::min<std::size_t>(entry.payload.size(), INT_MAX)) return {};
  const Bytes packed = entry.payload.first(header.packed_bytes);
  std::vector<std::byte> plain(header.unpacked_bytes);
  const std::size_t size =
      (header.flags & EntryHeader::kZstd) != 0
          ? ZSTD_decompress(plain.data(), plain.size(), packed.data(), packed.size())
          : static_cast<std::size_t>(LZ4_decompress_safe(
                ipc::as_text(packed).data(), reinterpret_cast<char*>(plain.data()),
                static_cast<int>(packed.size()), static_cast<int>(plain.size())));
  return size == plain.size() ? plain : std::vector<std::byte>();
}

}  // namespace

FatbinChoice choose_from_fatbin(Bytes fatbin, std::uint32_t compute_capability,
                                std::size_t most_bytes) {
  std::vector<Entry> entries;
  try {
    entries = entries_of(fatbin);
  } catch (const Failure&) {
    return {};
  }
  const Entry* best = nullptr;
  std::uint32_t best_fitness = 0;
  bool tied = false;
  bool has_ptx = false;
  for (const Entry& entry : entries) {
    const std::uint32_t fit = fitness(entry.header, compute_capability);
    if (fit == 0) continue;
    const std::uint16_t kind = entry.header.extent.kind;
    if (kind != EntryHeader::kPtx && kind != EntryHeader::kCubin) return {};
    has_ptx = has_ptx || kind == EntryHeader::kPtx;
    if (kind == EntryHeader::kPtx || fit < best_fitness) continue;
    tied = fit == best_fitness;
    best = &entry;
    best_fitness = fit;
  }
  if (best == nullptr) return {has_ptx ? FatbinChoice::Kind::kPtx : FatbinChoice::Kind::kUnknown};
  std::vector<std::byte> cubin = tied ? std::vector<std::byte>() : unpack(*best, most_bytes);
  if (cubin.empty()) return {};
  return {FatbinChoice::Kind::kCubin, std::move(cubin)};
}

}  // namespace ctxbroker::broker

// The memory through which kernels print and assert. The GPU's handlers write it, and the CUDA
// driver of the broker reads it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/portable.hpp"

// NOLINTBEGIN(modernize-avoid-c-arrays): the handlers use these through volatile pointers.
namespace ctxbroker::kernels {

/// The handlers, as a fatbin that must be linked.
[[nodiscard]] std::span<const std::byte> output_handlers_image();

/// The most that a handler takes of its caller's registers, and of the stack below its frame.
inline constexpr std::uint32_t kHandlerRegisters = 24, kHandlerStackBytes = 128;

inline constexpr std::uint32_t kMaxAssertLines = 32;
/// About as many grids as a GPU runs at once. In any further one, every failing thread stays.
inline constexpr std::uint32_t kMaxFailingGrids = 122;

/// In device memory, where a million threads can contend for it. It starts as zeros.
struct OutputCounters {
  unsigned long long assert_lines;  ///< The area's phase times 2^32, plus the lines begun in it.
  std::uint32_t failing_grids[kMaxFailingGrids];  ///< OutputTag::launch, or 0 in a free place.
  unsigned long long admitted_bytes;              ///< Of records that fit, or are finding out.
  unsigned long long placed_bytes;                ///< Of records that fit.
};
static_assert(sizeof(OutputCounters) == 512);

/// Longer strings are cut.
struct AssertLine {
  std::uint32_t complete;
  std::uint32_t line, block[3], thread[3];
  char file[992], text[1024], function[2048];
};

/// In pinned memory.
struct AssertArea {
  std::uint32_t phase;  ///< Only rises. Failing threads leave when it does, or if it is odd.
  alignas(128) std::uint32_t failed;  ///< Set once a thread stays and the first lines are complete.
  AssertLine lines[kMaxAssertLines];
};

inline constexpr std::uint32_t kPrintRingBytes = 8 << 20;

/// In pinned memory. A record starts with its size, a multiple of 4 that is written last. Then
/// comes what encode_print() emits. The reader puts zeros back.
struct PrintRing {
  OutputCounters* counters;
  unsigned long long consumed_bytes;               ///< Stored by the host.
  alignas(128) unsigned long long finished_bytes;  ///< Counts a record before it gets its size.
  alignas(128) std::uint32_t dropped;              ///< Set if a record did not fit.
  alignas(128) std::uint8_t bytes[kPrintRingBytes];
};

/// The hidden last parameter of a kernel that prints or asserts. A handler runs with its caller's
/// parameters, and searches them for the mark.
struct OutputTag {
  /// With the offset mixed in, a tag that an earlier launch has left in padding is not mistaken.
  static constexpr std::uint64_t kMark = 0x9d3c'51e7'a60b'f428;

  std::uint64_t mark;  ///< kMark ^ the tag's offset among the parameters.
  AssertArea* asserts;
  OutputCounters* assert_counters;
  PrintRing* prints;
  std::uint32_t launch;  ///< Differs between the grids that run at once, and is not 0.
  std::uint32_t unused;
};

/// What a character means after the % of a conversion.
enum class FormatPart : std::uint8_t {
  kModifier,  ///< A flag, a digit, the point or h.
  kLong,      ///< Makes an integer 8 bytes.
  kStar,
  kInteger,
  kEightBytes,  ///< A double or a pointer.
  kString,
  kOther,  ///< Ends the conversion, and takes no argument.
};

/// It tests bits, as a handler cannot reach a table of its own.
CTXBROKER_PORTABLE FormatPart format_part(char c) {
  constexpr auto kBit = [](char letter) { return 1U << (letter & 31); };
  constexpr std::uint32_t kLongs = kBit('l') | kBit('z') | kBit('j') | kBit('t');
  constexpr std::uint32_t kIntegers =
      kBit('c') | kBit('d') | kBit('i') | kBit('o') | kBit('u') | kBit('x');
  constexpr std::uint32_t kDoubles = kBit('a') | kBit('e') | kBit('f') | kBit('g');
  constexpr std::uint32_t kFlags = kBit(' ') | kBit('#') | kBit('+') | kBit('-') | kBit('.');
  const std::uint32_t bit = 1U << (c & 31);
  const int row = static_cast<std::uint8_t>(c) >> 5;  // 1 has the digits, 2 and 3 the letters.
  if (c == 'h' || (c >= '0' && c <= '9') || (row == 1 && (bit & kFlags) != 0))
    return FormatPart::kModifier;
  if (c == '*') return FormatPart::kStar;
  if (c == 's') return FormatPart::kString;
  if (row == 3 && (bit & kLongs) != 0) return FormatPart::kLong;
  if (c == 'X' || (row == 3 && (bit & kIntegers) != 0)) return FormatPart::kInteger;
  if (c == 'p' || ((row == 2 || row == 3) && (bit & kDoubles) != 0)) return FormatPart::kEightBytes;
  return FormatPart::kOther;
}

/// Emits the bytes of a format, with each argument behind the character that takes it: a number as
/// its 4 or 8 bytes, and a string with its NUL, after a byte that is 0 for a null pointer.
/// `arguments` are packed as vprintf gets them. Returns how many were taken.
template <class Emit>
CTXBROKER_PORTABLE int encode_print(const char* format, const char* arguments, Emit emit) {
  int taken = 0;
  std::uint32_t offset = 0;
  std::uint32_t integer_bytes = 0;  // 0 outside a conversion.
  CTXBROKER_NO_UNROLL
  for (;; ++format) {
    const char c = *format;
    emit(c);
    if (c == '\0') return taken;
    if (integer_bytes == 0) {
      if (c == '%') integer_bytes = 4;
      continue;
    }
    const FormatPart part = format_part(c);
    if (part == FormatPart::kLong) integer_bytes = 8;
    if (part <= FormatPart::kLong) continue;
    std::uint32_t size = 8;
    if (part == FormatPart::kInteger && c != 'c') size = integer_bytes;
    if (part == FormatPart::kStar || c == 'c') size = 4;
    if (part != FormatPart::kStar) integer_bytes = 0;
    if (part == FormatPart::kOther) continue;
    ++taken;
    offset = (offset + size - 1) & ~(size - 1);
    const char* from = arguments == nullptr ? nullptr : arguments + offset;
    offset += size;
    if (part == FormatPart::kString) {
      if (from != nullptr) from = *reinterpret_cast<const char* const*>(from);
      emit(from != nullptr ? 1 : 0);
      size = from != nullptr ? kPrintRingBytes : 0;
    }
    CTXBROKER_NO_UNROLL
    for (; size > 0; --size) {
      const char byte = from == nullptr ? '\0' : *from++;
      emit(byte);
      if (c == 's' && byte == '\0') break;
    }
  }
}

}  // namespace ctxbroker::kernels
// NOLINTEND(modernize-avoid-c-arrays)

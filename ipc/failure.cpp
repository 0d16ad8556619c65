#include "ipc/failure.hpp"

#include <new>
#include <system_error>

namespace ctxbroker::ipc {
namespace {

/// The length of the printable character at the front of `raw`, or 0.
std::size_t printable_length(std::string_view raw) {
  const auto byte = [&](std::size_t i) { return static_cast<unsigned char>(raw[i]); };
  if (byte(0) < 0x80) return byte(0) >= 0x20 && byte(0) != 0x7f ? 1 : 0;
  const std::size_t length = byte(0) >= 0xf0 ? 4 : byte(0) >= 0xe0 ? 3 : 2;
  if (byte(0) < 0xc2 || byte(0) > 0xf4 || raw.size() < length) return 0;
  std::uint32_t point = byte(0) & (0x7fU >> length);
  for (std::size_t i = 1; i < length; ++i) {
    if ((byte(i) & 0xc0) != 0x80) return 0;
    point = point << 6 | (byte(i) & 0x3f);
  }
  const std::uint32_t least = length == 2 ? 0xa0 : length == 3 ? 0x800 : 0x10000;
  const bool surrogate = point >= 0xd800 && point < 0xe000;
  const bool reorders_text = point == 0x61c || point == 0x200e || point == 0x200f ||
                             (point >= 0x2028 && point <= 0x202e) ||
                             (point >= 0x2066 && point <= 0x2069);
  return point >= least && point <= 0x10ffff && !surrogate && !reorders_text ? length : 0;
}

}  // namespace

bool is_device_fault(Code code) {
  const auto value = static_cast<int>(code);
  // Uncorrectable and contained errors, an illegal address, a timeout, an assert, the other traps.
  return value == 214 || value == 220 || value == 226 || value == 700 || value == 702 ||
         value == 710 || (value >= 714 && value <= 719) || value == 721;
}

std::string printable(std::string_view raw, std::size_t limit) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string out;
  while (!raw.empty() && out.size() < limit) {
    const std::size_t length = printable_length(raw);
    if (length > 0) {
      out += raw.substr(0, length);
    } else {
      const auto byte = static_cast<unsigned char>(raw[0]);
      out += {'\\', 'x', kDigits[byte >> 4], kDigits[byte & 15]};
    }
    raw.remove_prefix(length > 0 ? length : 1);
  }
  return raw.empty() ? out : out + "...";
}

std::string hex(std::uint64_t address) { return text("0x", std::hex, address); }

Failure Failure::system(std::string_view action, int error) {
  const char* cure = error == EMFILE ? " (raise `ulimit -n`)" : "";
  return Failure(error == ENOMEM ? Code::kOutOfMemory : Code::kSystem, "cannot ", action, ": ",
                 std::generic_category().message(error), cure);
}

Failure Failure::current() {
  try {
    throw;
  } catch (const Failure& failure) {
    return failure;
  } catch (const std::bad_alloc&) {
    return Failure(Code::kOutOfMemory, "out of host memory");
  } catch (const std::exception& error) {
    return Failure(Code::kSystem, printable(error.what()));
  }
}

}  // namespace ctxbroker::ipc

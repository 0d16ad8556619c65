#include "ipc/base/failure.hpp"

#include <new>
#include <system_error>

#include "util/printable.hpp"

namespace ctxbroker::ipc {

bool is_device_fault(Code code) {
  const auto value = static_cast<int>(code);
  // Uncorrectable and contained errors, an illegal address, a timeout, an assert, the other traps.
  return value == 214 || value == 220 || value == 226 || value == 700 || value == 702 ||
         value == 710 || (value >= 714 && value <= 719) || value == 721;
}

std::string printable(std::string_view raw, std::size_t limit) {
  return util::printable(raw, util::Newlines::kEscape, limit);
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

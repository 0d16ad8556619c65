#include "clientlib/loader/static_tls.hpp"

#include <sys/auxv.h>
#include <unistd.h>

#include <charconv>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "clientlib/loader/elf_file.hpp"
#include "clientlib/loader/paths.hpp"
#include "util/setting.hpp"

namespace ctxbroker::loader {
namespace {

constexpr const char* kVariable = "GLIBC_TUNABLES";
constexpr std::string_view kReserveTunable = "glibc.rtld.optional_static_tls=";
/// Starts this library's part of the variable. glibc ignores a tunable that it does not know.
constexpr const char* kMarker = "ctxbroker.restarted=1:";
constexpr std::uint64_t kDefaultReserve = 512;
/// What the first libraries may take of the room that glibc keeps beside the tunable reserve.
constexpr std::uint64_t kAllowance = 512;
/// For the libraries that are yet to be counted, and those that the program opens later.
constexpr std::uint64_t kSpare = 4096;

std::string_view tunables() { return util::setting(kVariable); }

std::uint64_t current_reserve() {
  const std::string_view list = tunables();
  std::uint64_t bytes = kDefaultReserve;
  if (const std::size_t start = list.rfind(kReserveTunable); start != std::string_view::npos) {
    const std::string_view number = list.substr(start + kReserveTunable.size());
    std::from_chars(number.data(), number.data() + number.size(), bytes);
  }
  return bytes;
}

std::uint64_t static_tls_bytes(const ElfFile& library) {
  constexpr std::uint64_t kMostBytes = 1 << 30;
  const auto tls = library.segment(PT_TLS);
  if (!tls || tls->p_memsz > kMostBytes || tls->p_align > kMostBytes) return 0;
  // A program that uses a library's variable makes that library's storage static too.
  const bool is_static = (library.dynamic_value(DT_FLAGS).value_or(0) & DF_STATIC_TLS) != 0 ||
                         (tls->p_memsz > kAllowance / 2 && !library.exports(STT_TLS).empty());
  return is_static ? tls->p_memsz + tls->p_align : 0;
}

void restart(std::uint64_t reserve, char** arguments) {
  // A program that was given to ld.so as an argument has lost the options before its name.
  const auto program = file_id("/proc/self/exe");
  if (!program || getauxval(AT_BASE) == 0) return;

  const std::string prefix = std::string(kVariable) + '=';
  std::string setting = prefix + std::string(tunables()) + (tunables().empty() ? "" : ":");
  setting.append(kMarker).append(kReserveTunable).append(std::to_string(reserve));
  std::vector<char*> environment{setting.data()};
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (!std::string_view(*entry).starts_with(prefix)) environment.push_back(*entry);
  }
  environment.push_back(nullptr);

  // The path gives the process its name, so the same one is tried first.
  const auto* const started_as = reinterpret_cast<const char*>(getauxval(AT_EXECFN));
  if (file_id(started_as) == program) {
    execve(started_as, arguments, environment.data());
  } else {
    // The kernel has put a script's interpreter in front of the script's path, and will again.
    char** own = arguments;
    while (*own != nullptr && std::strcmp(*own, started_as) != 0) ++own;
    if (*own != nullptr) execve(started_as, own, environment.data());
  }
  execve("/proc/self/exe", arguments, environment.data());
}

}  // namespace

void make_room_for_tls(const char* library_path, char** arguments) {
  static std::uint64_t needed = 0;
  needed += static_tls_bytes(ElfFile(library_path));
  if (needed > kAllowance && needed - kAllowance > current_reserve()) {
    restart(needed + kSpare, arguments);
  }
}

void forget_tls_room() {
  char* const list = std::getenv(kVariable);
  char* const ours = list != nullptr ? std::strstr(list, kMarker) : nullptr;
  // In place, since the program's own C library shares the string.
  if (ours != nullptr) *(ours == list ? ours : ours - 1) = '\0';
}

}  // namespace ctxbroker::loader

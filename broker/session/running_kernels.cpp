#include "broker/session/running_kernels.hpp"

#include <cxxabi.h>

#include <cstdlib>
#include <memory>

#include "ipc/base/failure.hpp"

namespace ctxbroker::broker {
namespace {

std::string readable(const std::string& symbol) {
  // The demangler's time and stack grow fast with the length, and it reads "f" as "float".
  const bool mangled = symbol.starts_with("_Z") && symbol.size() < 1000;
  const std::unique_ptr<char, void (*)(void*)> plain(
      mangled ? abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr) : nullptr,
      std::free);
  return ipc::printable(plain ? plain.get() : symbol, 160);
}

}  // namespace

const std::string* RunningKernels::keep_name(const std::string& kernel) {
  constexpr std::size_t kMaxNames = 1 << 16;
  const bool room = names_.size() < kMaxNames || names_.contains(kernel);
  return &*names_.insert(room ? kernel : "?").first;
}

void RunningKernels::note_idle() {
  launches_when_idle_.store(launches_.load(std::memory_order_relaxed), std::memory_order_relaxed);
  several_.store(false, std::memory_order_relaxed);
}

std::string RunningKernels::describe(const std::string& process) const {
  if (launches_ == launches_when_idle_) return "a copy, a fill or a collective of " + process;
  const std::string* const kernel = latest_.load(std::memory_order_acquire);
  const std::string latest = kernel != nullptr ? "kernel " + readable(*kernel) : "a graph";
  if (!several_) return ipc::text(latest, " of ", process);
  return ipc::text("the work of ", process, ", up to ", latest);
}

}  // namespace ctxbroker::broker

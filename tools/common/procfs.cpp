#include "tools/common/procfs.hpp"

#include <fstream>
#include <stdexcept>
#include <string>

namespace ctxbroker::tools {

bool driver_loaded() {
  std::ifstream maps("/proc/self/maps");
  if (!maps) throw std::runtime_error("cannot read /proc/self/maps; mount /proc");
  for (std::string line; std::getline(maps, line);) {
    const bool drop_in = line.find("/lib/ctxbroker/libcuda.so") != std::string::npos;
    if (!drop_in && line.find("/libcuda.so") != std::string::npos) return true;
  }
  return false;
}

bool running(pid_t pid) {
  std::ifstream status("/proc/" + std::to_string(pid) + "/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with("State:")) return line.find("zombie") == std::string::npos;
  }
  return false;
}

}  // namespace ctxbroker::tools

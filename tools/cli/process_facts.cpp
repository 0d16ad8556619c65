#include "tools/cli/process_facts.hpp"

#include <charconv>
#include <filesystem>
#include <fstream>
#include <sstream>

namespace ctxbroker::cli {
namespace {

std::ifstream open_fact(pid_t pid, const char* file) {
  return std::ifstream("/proc/" + std::to_string(pid) + '/' + file);
}

}  // namespace

std::vector<pid_t> all_processes() {
  std::vector<pid_t> pids;
  for (const auto& entry : std::filesystem::directory_iterator("/proc")) {
    const std::string name = entry.path().filename();
    pid_t pid = 0;
    if (std::from_chars(name.data(), name.data() + name.size(), pid).ec == std::errc()) {
      pids.push_back(pid);
    }
  }
  return pids;
}

std::optional<Identity> identity_of(pid_t pid) {
  // "pid (name) state parent ...", where the name may hold parentheses and newlines.
  std::string text;
  std::getline(open_fact(pid, "stat"), text, '\0');
  const std::size_t open = text.find('(');
  const std::size_t close = text.rfind(')');
  if (close == std::string::npos) return std::nullopt;

  Identity identity{.name = text.substr(open + 1, close - open - 1)};
  std::istringstream fields(text.substr(close + 1));
  std::string skipped;
  fields >> skipped >> identity.parent;
  constexpr int kFieldsBeforeStart = 17;
  for (int field = 0; field < kFieldsBeforeStart; ++field) fields >> skipped;
  if (!(fields >> identity.start)) return std::nullopt;
  return identity;
}

std::optional<std::vector<std::string>> environment_of(pid_t pid) {
  std::ifstream file = open_fact(pid, "environ");
  if (!file) return std::nullopt;
  std::vector<std::string> entries;
  for (std::string entry; std::getline(file, entry, '\0');) entries.push_back(entry);
  return entries;
}

std::optional<std::string> value_of(const std::vector<std::string>& environment,
                                    const std::string& name) {
  const std::string prefix = name + '=';
  for (const std::string& entry : environment) {
    if (entry.starts_with(prefix)) return entry.substr(prefix.size());
  }
  return std::nullopt;
}

bool maps_file(pid_t pid, std::string_view path) {
  std::ifstream maps = open_fact(pid, "maps");
  for (std::string line; std::getline(maps, line);) {
    // No field before the path has a slash.
    if (line.ends_with(path) && line.find('/') == line.size() - path.size()) return true;
  }
  return false;
}

}  // namespace ctxbroker::cli

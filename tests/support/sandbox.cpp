#include "tests/support/sandbox.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <sstream>

namespace ctxbroker::test {
namespace {

std::vector<std::filesystem::path> files_in(const std::filesystem::path& folder,
                                            const std::string& extension) {
  std::vector<std::filesystem::path> files;
  std::error_code missing;
  for (const auto& entry : std::filesystem::directory_iterator(folder, missing)) {
    if (entry.path().extension() == extension) files.push_back(entry.path());
  }
  return files;
}

}  // namespace

const std::optional<std::string>& first_gpu() {
  static const std::optional<std::string> gpu = []() -> std::optional<std::string> {
    const Outcome listed =
        Process::fork([] { std::cout << list_gpus().front() << std::flush; }).wait();
    if (!listed.out.starts_with("GPU-")) return std::nullopt;
    return listed.out;
  }();
  return gpu;
}

Sandbox::Sandbox() {
  std::string name = std::filesystem::temp_directory_path() / "ctxbroker-test-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) throw std::system_error(errno, std::generic_category());
  folder_ = name;
  setenv("CTXBROKER_DIR", sockets().c_str(), 1);
  unsetenv("CTXBROKER_BACKEND");
  unsetenv("CTXBROKER_NAME");
}

std::vector<pid_t> Sandbox::brokers() const {
  std::vector<pid_t> pids;
  for (const auto& lock : files_in(sockets(), ".lock")) {
    const int fd = open(lock.c_str(), O_RDONLY | O_CLOEXEC);
    pid_t pid = 0;
    if (flock(fd, LOCK_SH | LOCK_NB) != 0 && std::ifstream(lock) >> pid) pids.push_back(pid);
    close(fd);
  }
  return pids;
}

Sandbox::~Sandbox() {
  const std::vector<pid_t> running = brokers();
  for (const pid_t pid : running) kill(pid, SIGTERM);
  for (const pid_t pid : running) {
    if (eventually([&] { return !alive(pid); })) continue;
    ADD_FAILURE() << "broker " << pid << " ignores SIGTERM";
    kill(pid, SIGKILL);
  }
  for (const auto& log : files_in(sockets(), ".log")) {
    std::stringstream text;
    text << std::ifstream(log).rdbuf();
    EXPECT_THAT(text.str(), testing::Not(testing::ContainsRegex("Sanitizer|runtime error:")));
    if (HasFailure()) std::cout << log << ":\n" << text.str();
  }
  std::error_code ignored;
  std::filesystem::remove_all(folder_, ignored);
}

void EveryDriver::SetUp() {
  if (on_gpu() && !first_gpu()) GTEST_SKIP() << "no GPU";
  setenv("CTXBROKER_BACKEND", std::string(name_of(GetParam())).c_str(), 1);
}

SessionOptions EveryDriver::options() {
  return {.backend = GetParam(), .gpu = on_gpu() ? first_gpu().value() : "0"};
}

testing::AssertionResult throws(ErrorCode code, const std::string& text,
                                const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    if (error.code() == code && std::string(error.what()).find(text) != std::string::npos) {
      return testing::AssertionSuccess();
    }
    return testing::AssertionFailure()
           << "threw code " << static_cast<int>(error.code()) << ": " << error.what();
  }
  return testing::AssertionFailure() << "threw nothing";
}

}  // namespace ctxbroker::test

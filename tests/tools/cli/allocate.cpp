// allocate MIB [COMMAND...]
// Prints "got MIB of TOTAL" or "no room", and keeps the memory while the command runs.
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <ctxbroker/ctxbroker.hpp>
#include <iostream>
#include <string>

int main(int argc, char** argv) try {
  const ctxbroker::Session session;
  const ctxbroker::Buffer buffer(session, std::stoul(argv[1]) << 20);
  std::cout << "got " << argv[1] << " of " << (session.memory().total >> 20) << std::endl;
  pid_t child = 0;
  if (argc > 2 && posix_spawnp(&child, argv[2], nullptr, nullptr, argv + 2, environ) == 0) {
    waitpid(child, nullptr, 0);
  }
  return 0;
} catch (const ctxbroker::Error& error) {
  std::cout << (error.code() == ctxbroker::ErrorCode::kOutOfMemory ? "no room" : error.what())
            << '\n';
  return 1;
}

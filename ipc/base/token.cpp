#include "ipc/base/token.hpp"

#include <sys/random.h>

#include "ipc/base/failure.hpp"

namespace ctxbroker::ipc {

Token random_token() {
  Token token;
  while (getrandom(token.data(), sizeof token, 0) != sizeof token) {
    if (errno != EINTR) throw Failure::system("get random bytes");
  }
  return token;
}

}  // namespace ctxbroker::ipc

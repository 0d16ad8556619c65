// An ordinary CUDA process and a client each read the other's memory. Needs a GPU.
#include <cuda_runtime_api.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <ctxbroker/ctxbroker.hpp>
#include <iostream>
#include <stdexcept>

namespace cb = ctxbroker;

namespace {

constexpr std::size_t kBytes = 2 << 20;

/// Sends `mine` and returns what the other process sent.
template <class T>
T trade(int socket, T mine) {
  if (send(socket, &mine, sizeof mine, MSG_NOSIGNAL) != sizeof mine ||
      recv(socket, &mine, sizeof mine, 0) != sizeof mine) {
    throw std::runtime_error("the other process is gone");
  }
  return mine;
}

void check(cudaError_t result) {
  if (result != cudaSuccess) throw std::runtime_error(cudaGetErrorString(result));
}

void run_with_own_context(int socket) {
  void* mine = nullptr;
  check(cudaMalloc(&mine, kBytes));
  check(cudaMemset(mine, 'C', kBytes));
  check(cudaDeviceSynchronize());

  cudaIpcMemHandle_t handle{};
  check(cudaIpcGetMemHandle(&handle, mine));
  void* theirs = nullptr;
  check(cudaIpcOpenMemHandle(&theirs, trade(socket, handle), cudaIpcMemLazyEnablePeerAccess));
  char letter = 0;
  check(cudaMemcpy(&letter, theirs, 1, cudaMemcpyDeviceToHost));
  std::cout << "the CUDA process read " << letter << '\n';
  check(cudaIpcCloseMemHandle(theirs));
  trade(socket, true);  // Neither side frees its memory before the other is done with it.
}

void run_as_client(int socket) {
  const cb::Session session;
  const cb::Buffer mine = cb::Buffer::exportable(session, kBytes);
  session.stream().fill(mine, 'B');
  session.synchronize();  // A handle orders no work.
  {
    const cb::CudaIpcHandle handle = trade(socket, mine.cuda_ipc_handle());
    const cb::Buffer theirs = cb::Buffer::open(session, handle);
    std::cout << "the client read " << session.stream().download<char>(theirs)[0] << '\n';
  }
  trade(socket, true);
}

}  // namespace

int main() try {
  std::array<int, 2> sockets{};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, sockets.data()) != 0) return 1;
  if (fork() == 0) {
    close(sockets[0]);
    run_with_own_context(sockets[1]);
    return 0;
  }
  close(sockets[1]);
  run_as_client(sockets[0]);
  int status = 0;
  return wait(&status) > 0 && status == 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

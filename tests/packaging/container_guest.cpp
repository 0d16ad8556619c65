// A client for container_test to run in a container.
//
//   give  pushes a tensor that it has uploaded from pinned memory
//   take  pops one, downloads it to pinned memory, and prints its sum
//   work  prints its pid, then works until its session ends
#include <unistd.h>

#include <ctxbroker/ctxbroker.hpp>
#include <iostream>
#include <numeric>
#include <string_view>
#include <thread>

namespace cb = ctxbroker;

int main(int argc, char** argv) try {
  constexpr std::size_t kCount = 1000;
  const std::string_view role = argc > 1 ? argv[1] : "";
  const cb::Session session;
  cb::Stream& stream = session.stream();
  cb::TensorQueue queue(session, "containers");
  const cb::PinnedBuffer pinned(session, kCount * sizeof(int));
  const std::span<int> values = pinned.span<int>();

  if (role == "take") {
    stream.download(values, queue.pop(stream));
    stream.synchronize();
    std::cout << std::reduce(values.begin(), values.end()) << '\n';
    return 0;
  }
  const cb::Tensor tensor(session, cb::DType::kInt32, {kCount});
  std::iota(values.begin(), values.end(), 1);
  if (role == "give") {
    stream.upload(tensor, values);
    queue.push(tensor, stream);
    return 0;
  }
  std::cout << getpid() << '\n' << std::flush;
  for (;; std::this_thread::sleep_for(std::chrono::milliseconds(10))) {
    stream.upload(tensor, values);
    stream.synchronize();
  }
} catch (const cb::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

// A producer process hands batches to a consumer process. The data never moves.
//
// With no argument this is the consumer, which runs the program again as the producer.
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <ctxbroker/ctxbroker.hpp>
#include <iostream>
#include <string>

namespace cb = ctxbroker;

namespace {

constexpr int kBatches = 3;

void produce(cb::TensorQueue& queue, const cb::Session& session) {
  cb::Stream& stream = session.stream();
  for (int i = 0; i < kBatches; ++i) {
    const cb::Tensor batch(session, cb::DType::kInt32, {32, 128});
    stream.fill(batch, i);
    queue.push(batch, stream);  // Does not wait for the fill.
  }
}

void consume(cb::TensorQueue& queue, const cb::Session& session) {
  cb::Stream& stream = session.stream();
  for (int i = 0; i < kBatches; ++i) {
    const cb::Tensor batch = queue.pop(stream);  // Later work on `stream` runs after the fill.
    std::cout << batch.shape()[0] << " rows of " << stream.download<int>(batch)[0] << '\n';
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const cb::Session session;
  cb::TensorQueue queue(session, "batches");
  if (argc > 1) {
    produce(queue, session);
    return 0;
  }

  // The queue is open here first, so it keeps the batches however early the producer exits.
  std::string role = "producer";
  const std::array<char*, 3> arguments = {argv[0], role.data(), nullptr};
  pid_t producer = 0;
  if (posix_spawnp(&producer, argv[0], nullptr, nullptr, arguments.data(), environ) != 0) return 1;
  consume(queue, session);
  int status = 0;
  return waitpid(producer, &status, 0) == producer && status == 0 ? 0 : 1;
} catch (const cb::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

// Four processes on one GPU average a tensor, then pass a value round a ring.
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <ctxbroker/ctxbroker.hpp>

namespace cb = ctxbroker;

namespace {

int run_rank(const cb::CommunicatorId& id, int rank, int size) try {
  const cb::Session session;
  cb::Stream& stream = session.stream();
  cb::Communicator world(session, id, rank, size);  // Waits for the other ranks.

  const cb::Tensor gradient(session, cb::DType::kFloat32, {1024, 1024});
  stream.fill(gradient, static_cast<float>(rank));
  world.all_reduce(gradient, cb::ReduceOp::kAvg, stream);

  const cb::Tensor mine(session, cb::DType::kInt32, {1});
  const cb::Tensor theirs(session, cb::DType::kInt32, {1});
  stream.fill(mine, rank);
  cb::Communicator::group([&] {
    world.send(mine, (rank + 1) % size, stream);
    world.receive(theirs, (rank + size - 1) % size, stream);
  });

  std::printf("rank %d: mean %g, heard from %d\n", rank, stream.download<float>(gradient).back(),
              stream.download<int>(theirs).back());
  return 0;
} catch (const cb::Error& error) {
  std::fprintf(stderr, "rank %d: %s\n", rank, error.what());
  return 1;
}

}  // namespace

int main() {
  const int size = 4;
  const auto id = cb::CommunicatorId::generate();
  for (int rank = 0; rank < size; ++rank) {
    if (fork() == 0) return run_rank(id, rank, size);
  }

  bool failed = false;
  for (int status = 0; wait(&status) > 0;) failed |= status != 0;
  return failed ? 1 : 0;
}

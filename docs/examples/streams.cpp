// Uploads the next chunk on one stream while another works on the last, and times the work.
#include <algorithm>
#include <ctxbroker/ctxbroker.hpp>
#include <iostream>

#include "saxpy.hpp"

namespace cb = ctxbroker;

int main() try {
  const cb::Session session;
  const cb::Kernel kernel = cb::Module(session, saxpy()).kernel("saxpy_kernel");
  const std::size_t chunks = 8;
  const std::size_t n = 100'000;
  const cb::Tensor rows(session, cb::DType::kFloat32, {chunks, n});
  const cb::Tensor sum(session, cb::DType::kFloat32, {n});

  const cb::PinnedBuffer input(session, chunks * n * sizeof(float));
  std::ranges::fill(input.span<float>(), 1.0F);

  cb::Stream copy(session);
  cb::Stream compute(session);
  cb::Event uploaded(session);
  cb::Event start(session, cb::Event::Timing::kOn);
  cb::Event stop(session, cb::Event::Timing::kOn);

  compute.fill(sum, 0.0F);
  compute.record(start);
  for (std::size_t i = 0; i < chunks; ++i) {
    const cb::Tensor row = rows.slice(i, i + 1);
    copy.upload(row, input.span<float>().subspan(i * n, n));
    copy.record(uploaded);
    compute.wait(uploaded);
    compute.launch(kernel, cb::LaunchConfig::over(n), 1.0F, row, sum, n);
  }
  compute.record(stop);
  std::cout << stop.since(start).count() << " ms\n";

  std::cout << "each sum is " << compute.download<float>(sum).back() << '\n';
} catch (const cb::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

// Runs a kernel from a process that has no CUDA context.
#include <ctxbroker/ctxbroker.hpp>
#include <iostream>
#include <vector>

#include "saxpy.hpp"  // Made from saxpy.cu; declares saxpy().

namespace cb = ctxbroker;

int main() try {
  const cb::Session session;  // Starts the GPU's broker if none runs.
  cb::Stream& stream = session.stream();
  const cb::Kernel kernel = cb::Module(session, saxpy()).kernel("saxpy_kernel");

  const std::size_t n = 4;
  const cb::Tensor x(session, cb::DType::kFloat32, {n});
  const cb::Tensor y(session, cb::DType::kFloat32, {n});
  stream.upload(x, std::vector<float>{1, 2, 3, 4});
  stream.fill(y, 0.5F);
  stream.launch(kernel, cb::LaunchConfig::over(n), 10.0F, x, y, n);

  for (const float value : stream.download<float>(y)) std::cout << value << '\n';
} catch (const cb::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

// Uses the typed API, <<<>>> launches and cuBLAS on the same memory and streams, and prints what
// each stage gave. Only the order of the stream keeps a stage from overtaking the one before.
#include <cublas_v2.h>
#include <cuda_runtime.h>

#include <cstdio>
#include <cstdlib>
#include <ctxbroker/ctxbroker.hpp>
#include <vector>

#define CHECK(call)                                                         \
  do {                                                                      \
    if (const int code = (call); code != 0) {                               \
      std::fprintf(stderr, "line %d: %s gave %d\n", __LINE__, #call, code); \
      std::exit(1);                                                         \
    }                                                                       \
  } while (false)

namespace {

constexpr int kSide = 256;
constexpr int kCount = kSide * kSide;
constexpr std::size_t kBytes = kCount * sizeof(float);

__device__ float step;

__global__ void add_step_slowly(float* values) {
  for (int i = 0; i < 200; ++i) __nanosleep(100'000);
  values[blockIdx.x * kSide + threadIdx.x] += step;
}

void report(const char* stage, const std::vector<float>& values) {
  bool uniform = true;
  for (const float value : values) uniform = uniform && value == values[0];
  std::printf("%s: %s %.0f\n", stage, uniform ? "all" : "first", values[0]);
}

}  // namespace

int main() {
  const ctxbroker::Session session;
  ctxbroker::Stream stream(session);
  const cudaStream_t native = stream.native_handle();
  const ctxbroker::Buffer left(session, kBytes);
  const ctxbroker::Buffer product(session, kBytes);
  float* right = nullptr;
  CHECK(cudaMalloc(&right, kBytes));
  const ctxbroker::DeviceSpan right_span{right, kBytes};
  const float one = 1;
  const float zero = 0;
  CHECK(cudaMemcpyToSymbolAsync(step, &one, sizeof one, 0, cudaMemcpyHostToDevice, native));
  cublasHandle_t blas = nullptr;
  const std::size_t without_cublas = session.memory().session;
  const auto report_pool = [&] {
    const bool backed = session.memory().session >= without_cublas + (4 << 20);
    std::printf("cuBLAS's pool has %s\n", backed ? "memory" : "no memory");
  };
  CHECK(cublasCreate(&blas));
  report_pool();
  CHECK(cublasSetStream(blas, native));

  stream.fill(left, 1.0F);
  stream.upload(right_span, std::vector<float>(kCount, 3));
  add_step_slowly<<<kSide, kSide, 0, native>>>(left.data<float>());
  CHECK(cudaGetLastError());
  CHECK(cublasSgemm(blas, CUBLAS_OP_N, CUBLAS_OP_N, kSide, kSide, kSide, &one, left.data<float>(),
                    kSide, right, kSide, &zero, product.data<float>(), kSide));
  report("product", stream.download<float>(product));

  // The runtime's synchronize covers a typed stream, and its copies reach typed pinned memory.
  const ctxbroker::PinnedBuffer pinned(session, kBytes);
  add_step_slowly<<<kSide, kSide, 0, native>>>(product.data<float>());
  stream.copy(right_span, product);
  CHECK(cudaMemcpyAsync(pinned.data(), right, kBytes, cudaMemcpyDefault, native));
  CHECK(cudaDeviceSynchronize());
  report("pinned", {pinned.data<float>(), pinned.data<float>() + kCount});

  // The session's synchronize covers a stream of the runtime.
  cudaStream_t side = nullptr;
  CHECK(cudaStreamCreateWithFlags(&side, cudaStreamNonBlocking));
  add_step_slowly<<<kSide, kSide, 0, side>>>(right);
  session.synchronize();
  report("side stream", stream.download<float>(right_span));

  // These keep partial results in the pool: a reduction, and a product that is split along k.
  float sum = 0;
  stream.fill(left, 1.0F);
  CHECK(cublasSasum(blas, kCount, left.data<float>(), 1, &sum));
  CHECK(cublasSgemm(blas, CUBLAS_OP_T, CUBLAS_OP_N, 4, 4, kCount / 4, &one, left.data<float>(),
                    kCount / 4, left.data<float>(), kCount / 4, &zero, product.data<float>(), 4));
  std::printf("sum: %.0f\n", sum);
  report("thin product", stream.download<float>(product.span().subspan(0, 16 * sizeof(float))));
  report_pool();

  cudaPointerAttributes attributes{};
  CHECK(cudaPointerGetAttributes(&attributes, left.data()));
  std::printf("a buffer is %s memory\n",
              attributes.type == cudaMemoryTypeDevice ? "device" : "other");
  CHECK(cublasDestroy(blas));
  CHECK(cudaStreamDestroy(side));
  CHECK(cudaFree(right));
}

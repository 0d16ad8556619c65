// The model's kernels. Matrices are row-major. Each output has one thread, which adds in a fixed
// order, so a run repeats bit for bit.
#include <ctxbroker/kernel.hpp>

#include "tools/train/dimensions.hpp"

using namespace ctxbroker::train;

namespace {

__device__ __forceinline__ int thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

/// Byte `position` of the context of `row`. Position kContext is the row's target.
__device__ __forceinline__ int byte_at(const unsigned char* windows, int row, int position) {
  return windows[row / kTargets * kWindow + row % kTargets + position];
}

struct Strip {
  float values[kStrip];
};

/// values[j] is the sum over k < depth of a[k * a_step] * b[k * b_step + j * b_spacing].
__device__ __forceinline__ Strip multiply(const float* a, int a_step, const float* b, int b_step,
                                          int b_spacing, int depth) {
  Strip sum = {};
  for (int k = 0; k < depth; ++k) {
    const float factor = a[k * a_step];
#ifndef __CUDACC__
#pragma GCC unroll 8
#endif
    for (int j = 0; j < kStrip; ++j) sum.values[j] += factor * b[k * b_step + j * b_spacing];
  }
  return sum;
}

}  // namespace

/// Looks up the embeddings of each row's context. One thread for each feature of each row.
extern "C" __global__ void embed(float* features, const float* table, const unsigned char* windows,
                                 int rows) {
  const int i = thread_index();
  if (i >= rows * kFeatures) return;
  const int byte = byte_at(windows, i / kFeatures, i % kFeatures / kEmbedding);
  features[i] = table[byte * kEmbedding + i % kEmbedding];
}
CTXBROKER_HOST_KERNEL(embed);

/// y = x * weights + bias. One thread for each strip of y.
extern "C" __global__ void dense(float* y, const float* x, const float* weights, const float* bias,
                                 int rows, int inputs, int outputs) {
  const int first = thread_index() * kStrip;
  if (first >= rows * outputs) return;
  const int row = first / outputs;
  const int column = first % outputs;
  const Strip sum = multiply(x + row * inputs, 1, weights + column, outputs, 1, inputs);
  for (int j = 0; j < kStrip; ++j) y[first + j] = sum.values[j] + bias[column + j];
}
CTXBROKER_HOST_KERNEL(dense);

/// Applies tanh in place. One thread for each value.
extern "C" __global__ void activate(float* values, int count) {
  const int i = thread_index();
  if (i < count) values[i] = tanhf(values[i]);
}
CTXBROKER_HOST_KERNEL(activate);

/// Writes each row's cross-entropy, and replaces its logits by their gradient, both times `scale`.
/// One thread for each row.
extern "C" __global__ void cross_entropy(float* losses, float* logits, const unsigned char* windows,
                                         int rows, float scale) {
  const int row = thread_index();
  if (row >= rows) return;
  float* values = logits + row * kVocabulary;
  const int target = byte_at(windows, row, kContext);

  float largest = values[0];
  for (int j = 1; j < kVocabulary; ++j) largest = values[j] > largest ? values[j] : largest;
  const float target_logit = values[target] - largest;
  float total = 0;
  for (int j = 0; j < kVocabulary; ++j) {
    values[j] = expf(values[j] - largest);
    total += values[j];
  }

  losses[row] = (logf(total) - target_logit) * scale;
  for (int j = 0; j < kVocabulary; ++j) {
    values[j] = (values[j] / total - (j == target ? 1.0F : 0.0F)) * scale;
  }
}
CTXBROKER_HOST_KERNEL(cross_entropy);

/// Adds up the rows of `matrix`. One thread for each column.
extern "C" __global__ void sum_rows(float* sums, const float* matrix, int rows, int columns) {
  const int column = thread_index();
  if (column >= columns) return;
  double sum = 0;
  for (int row = 0; row < rows; ++row) sum += matrix[row * columns + column];
  sums[column] = static_cast<float>(sum);
}
CTXBROKER_HOST_KERNEL(sum_rows);

/// d_weights = transpose(x) * d_y. One thread for each strip of d_weights.
extern "C" __global__ void dense_weight_gradient(float* d_weights, const float* x, const float* d_y,
                                                 int rows, int inputs, int outputs) {
  const int first = thread_index() * kStrip;
  if (first >= inputs * outputs) return;
  const Strip sum = multiply(x + first / outputs, inputs, d_y + first % outputs, outputs, 1, rows);
  for (int j = 0; j < kStrip; ++j) d_weights[first + j] = sum.values[j];
}
CTXBROKER_HOST_KERNEL(dense_weight_gradient);

/// d_x = d_y * transpose(weights). One thread for each strip of d_x.
extern "C" __global__ void dense_input_gradient(float* d_x, const float* d_y, const float* weights,
                                                int rows, int inputs, int outputs) {
  const int first = thread_index() * kStrip;
  if (first >= rows * inputs) return;
  const int row = first / inputs;
  const int input = first % inputs;
  const Strip sum =
      multiply(d_y + row * outputs, 1, weights + input * outputs, 1, outputs, outputs);
  for (int j = 0; j < kStrip; ++j) d_x[first + j] = sum.values[j];
}
CTXBROKER_HOST_KERNEL(dense_input_gradient);

/// Carries `gradient` back through the tanh that gave `activated`. One thread for each value.
extern "C" __global__ void activate_gradient(float* gradient, const float* activated, int count) {
  const int i = thread_index();
  if (i < count) gradient[i] *= 1 - activated[i] * activated[i];
}
CTXBROKER_HOST_KERNEL(activate_gradient);

/// One thread for each byte value. It searches for its own uses, as scattering would need atomics.
extern "C" __global__ void embed_gradient(float* d_table, const float* d_features,
                                          const unsigned char* windows, int rows) {
  const int byte = thread_index();
  if (byte >= kVocabulary) return;
  float sum[kEmbedding] = {};
  for (int row = 0; row < rows; ++row) {
    for (int position = 0; position < kContext; ++position) {
      if (byte_at(windows, row, position) != byte) continue;
      const float* use = d_features + row * kFeatures + position * kEmbedding;
      for (int j = 0; j < kEmbedding; ++j) sum[j] += use[j];
    }
  }
  for (int j = 0; j < kEmbedding; ++j) d_table[byte * kEmbedding + j] = sum[j];
}
CTXBROKER_HOST_KERNEL(embed_gradient);

/// One step of gradient descent with momentum. One thread for each parameter.
extern "C" __global__ void descend(float* parameters, float* velocity, const float* gradients,
                                   int count, float rate, float momentum) {
  const int i = thread_index();
  if (i >= count) return;
  const float speed = momentum * velocity[i] + gradients[i];
  // An unused embedding's speed would decay into subnormal numbers, which are slow on a CPU.
  velocity[i] = fabsf(speed) < 1e-30F ? 0 : speed;
  parameters[i] -= rate * speed;
}
CTXBROKER_HOST_KERNEL(descend);

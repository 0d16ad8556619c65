#include "tools/train/model.hpp"

#include <algorithm>
#include <cmath>

#include "model_kernels.hpp"
#include "tools/train/dimensions.hpp"
#include "tools/train/random.hpp"

namespace ctxbroker::train {

/// A fully connected layer's place in the flat vectors of parameters and of gradients.
struct Dense {
  int weights;
  int inputs;
  int outputs;

  [[nodiscard]] constexpr int bias() const { return weights + inputs * outputs; }
  [[nodiscard]] constexpr int end() const { return bias() + outputs; }
};

namespace {

constexpr int kTableEnd = kVocabulary * kEmbedding;
constexpr Dense kHiddenLayer{kTableEnd, kFeatures, kHidden};
constexpr Dense kOutputLayer{kHiddenLayer.end(), kHidden, kVocabulary};
constexpr int kParameters = kOutputLayer.end();
/// The loss follows the output layer's gradients, and so needs no all-reduce of its own.
constexpr int kLoss = kParameters;

// The order of a sum, and so its rounding, depends on the number of ranks. Plain momentum and a
// smooth activation keep that difference small. Adam would divide it by gradients near zero.
constexpr float kMomentum = 0.9F;
constexpr float kFullRate = 0.2F;
constexpr int kFullRateBatch = 64;

/// A smaller batch has noisier gradients, and takes smaller steps.
float learning_rate(int batch) {
  return kFullRate * static_cast<float>(std::min(batch, kFullRateBatch)) / kFullRateBatch;
}

std::vector<float> initial_parameters(std::uint64_t seed) {
  const Random random(seed, Random::Use::kParameters);
  std::vector<float> values(kParameters);
  const auto draw = [&](int begin, int end, float variance) {
    const float bound = std::sqrt(3 * variance);
    for (int i = begin; i < end; ++i) values[i] = (2 * random.uniform(i) - 1) * bound;
  };
  draw(0, kTableEnd, 1);
  draw(kHiddenLayer.weights, kHiddenLayer.bias(), 1.0F / kFeatures);
  // Small, so that the first guess is near uniform and the first loss near ln 256.
  draw(kOutputLayer.weights, kOutputLayer.bias(), 0.01F / kHidden);
  return values;
}

Tensor floats(const Session& session, std::size_t rows, std::size_t columns) {
  return {session, DType::kFloat32, {rows, columns}};
}

/// Small blocks spread these small grids over more multiprocessors.
LaunchConfig threads(int count) { return LaunchConfig::over(count, 64); }

}  // namespace

Model::Kernels::Kernels(const Module& module)
    : embed(module.kernel("embed")),
      dense(module.kernel("dense")),
      activate(module.kernel("activate")),
      cross_entropy(module.kernel("cross_entropy")),
      sum_rows(module.kernel("sum_rows")),
      dense_weight_gradient(module.kernel("dense_weight_gradient")),
      dense_input_gradient(module.kernel("dense_input_gradient")),
      activate_gradient(module.kernel("activate_gradient")),
      embed_gradient(module.kernel("embed_gradient")),
      descend(module.kernel("descend")) {}

std::size_t Model::parameter_count() { return kParameters; }

Model::Model(const Session& session, Communicator& ranks, int windows, int batch,
             std::uint64_t seed)
    : ranks_(ranks),
      rows_(windows * kTargets),
      // Every row counts alike, so the sum over the ranks is the global mean for uneven shares too.
      row_weight_(1.0F / static_cast<float>(batch * kTargets)),
      learning_rate_(learning_rate(batch)),
      kernels_(Module(session, model_kernels())),
      compute_(session),
      exchange_(session),
      computed_(session),
      exchanged_(session),
      parameters_(floats(session, kParameters, 1)),
      velocity_(floats(session, kParameters, 1)),
      gradients_(floats(session, kLoss + 1, 1)),
      windows_(session, DType::kUint8, {static_cast<std::size_t>(windows) * kWindow}),
      features_(floats(session, rows_, kFeatures)),
      hidden_(floats(session, rows_, kHidden)),
      logits_(floats(session, rows_, kVocabulary)),
      row_losses_(floats(session, rows_, 1)),
      d_hidden_(floats(session, rows_, kHidden)),
      d_features_(floats(session, rows_, kFeatures)) {
  compute_.fill(velocity_, 0.0F);
  if (ranks_.rank() == 0) compute_.upload(parameters_, initial_parameters(seed));
  ranks_.broadcast(parameters_, 0, compute_);
}

float Model::train(std::string_view windows) {
  compute_.upload(windows_, windows);
  forward(rows_);
  backward();
  exchange_.record(exchanged_);
  compute_.wait(exchanged_);
  compute_.launch(kernels_.descend, threads(kParameters), parameters_, velocity_, gradients_,
                  kParameters, learning_rate_, kMomentum);
  return compute_.download<float>(gradients_.slice(kLoss, kLoss + 1)).front();
}

std::vector<float> Model::predict(std::string_view context) {
  compute_.upload(windows_.slice(0, kContext), context);
  forward(1);
  return compute_.download<float>(logits_.slice(0, 1));
}

std::vector<float> Model::parameters() { return compute_.download<float>(parameters_); }

void Model::forward(int rows) {
  compute_.launch(kernels_.embed, threads(rows * kFeatures), features_, parameters_, windows_,
                  rows);
  apply(kHiddenLayer, hidden_, features_, rows);
  compute_.launch(kernels_.activate, threads(rows * kHidden), hidden_, rows * kHidden);
  apply(kOutputLayer, logits_, hidden_, rows);
}

void Model::backward() {
  compute_.launch(kernels_.cross_entropy, threads(rows_), row_losses_, logits_, windows_, rows_,
                  row_weight_);
  const Tensor& d_logits = logits_;
  compute_.launch(kernels_.sum_rows, threads(1), gradients_.data<float>() + kLoss, row_losses_,
                  rows_, 1);
  weight_gradients(kOutputLayer, hidden_, d_logits);
  start_all_reduce(kOutputLayer.weights, kLoss + 1);

  input_gradient(kOutputLayer, d_hidden_, d_logits);
  compute_.launch(kernels_.activate_gradient, threads(rows_ * kHidden), d_hidden_, hidden_,
                  rows_ * kHidden);
  weight_gradients(kHiddenLayer, features_, d_hidden_);
  start_all_reduce(kHiddenLayer.weights, kHiddenLayer.end());

  input_gradient(kHiddenLayer, d_features_, d_hidden_);
  compute_.launch(kernels_.embed_gradient, threads(kVocabulary), gradients_, d_features_, windows_,
                  rows_);
  start_all_reduce(0, kTableEnd);
}

void Model::apply(const Dense& layer, const Tensor& y, const Tensor& x, int rows) {
  const float* parameters = parameters_.data<float>();
  compute_.launch(kernels_.dense, threads(rows * layer.outputs / kStrip), y, x,
                  parameters + layer.weights, parameters + layer.bias(), rows, layer.inputs,
                  layer.outputs);
}

void Model::weight_gradients(const Dense& layer, const Tensor& x, const Tensor& d_y) {
  auto* gradients = gradients_.data<float>();
  compute_.launch(kernels_.dense_weight_gradient, threads(layer.inputs * layer.outputs / kStrip),
                  gradients + layer.weights, x, d_y, rows_, layer.inputs, layer.outputs);
  compute_.launch(kernels_.sum_rows, threads(layer.outputs), gradients + layer.bias(), d_y, rows_,
                  layer.outputs);
}

void Model::input_gradient(const Dense& layer, const Tensor& d_x, const Tensor& d_y) {
  compute_.launch(kernels_.dense_input_gradient, threads(rows_ * layer.inputs / kStrip), d_x, d_y,
                  parameters_.data<float>() + layer.weights, rows_, layer.inputs, layer.outputs);
}

void Model::start_all_reduce(int begin, int end) {
  compute_.record(computed_);
  exchange_.wait(computed_);
  ranks_.all_reduce(gradients_.slice(begin, end), ReduceOp::kSum, exchange_);
}

}  // namespace ctxbroker::train

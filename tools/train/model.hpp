#pragma once

#include <cstddef>
#include <cstdint>
#include <ctxbroker/ctxbroker.hpp>
#include <string_view>
#include <vector>

namespace ctxbroker::train {

struct Dense;

/// One rank's copy of a network that predicts the next byte: embeddings, a tanh layer, a softmax.
class Model {
 public:
  [[nodiscard]] static std::size_t parameter_count();

  /// This rank takes `windows` of the `batch` windows of each step. All ranks must construct their
  /// models together, as rank 0 broadcasts the parameters. `ranks` must outlive the model.
  Model(const Session& session, Communicator& ranks, int windows, int batch, std::uint64_t seed);

  /// Takes one step together with the other ranks, and waits for it. Returns the mean loss of the
  /// whole batch before the step, in nats for each byte.
  float train(std::string_view windows);

  /// The logits of the byte that follows the kContext bytes of `context`. Involves no other rank.
  [[nodiscard]] std::vector<float> predict(std::string_view context);

  [[nodiscard]] std::vector<float> parameters();

 private:
  struct Kernels {
    explicit Kernels(const Module& module);
    Kernel embed, dense, activate, cross_entropy, sum_rows, dense_weight_gradient,
        dense_input_gradient, activate_gradient, embed_gradient, descend;
  };

  void forward(int rows);
  void backward();
  void apply(const Dense& layer, const Tensor& y, const Tensor& x, int rows);
  void weight_gradients(const Dense& layer, const Tensor& x, const Tensor& d_y);
  void input_gradient(const Dense& layer, const Tensor& d_x, const Tensor& d_y);
  /// Sums gradients [begin, end) over the ranks, beside whatever `compute_` does next.
  void start_all_reduce(int begin, int end);

  Communicator& ranks_;
  int rows_;
  float row_weight_;
  float learning_rate_;

  Kernels kernels_;
  Stream compute_;
  Stream exchange_;
  Event computed_;
  Event exchanged_;

  Tensor parameters_, velocity_, gradients_;
  Tensor windows_, features_, hidden_, logits_, row_losses_, d_hidden_, d_features_;
};

}  // namespace ctxbroker::train

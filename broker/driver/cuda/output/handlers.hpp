#pragma once

#include "broker/driver/cuda/output/redirection.hpp"
#include "broker/driver/driver.hpp"

namespace ctxbroker::broker::cuda {

/// Keeps kernels/output_handlers.cu on the GPU.
class LoadedHandlers {
 public:
  /// Stalls.
  LoadedHandlers();

  /// Nothing if the handlers cannot be built for this GPU within what every caller has.
  [[nodiscard]] const std::optional<OutputHandlers>& addresses() const { return addresses_; }

 private:
  ModuleSource source_;
  std::unique_ptr<DriverModule> module_;
  std::optional<OutputHandlers> addresses_;
};

}  // namespace ctxbroker::broker::cuda

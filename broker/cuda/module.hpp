#pragma once

#include <memory>

#include "broker/cuda/api.hpp"
#include "broker/driver.hpp"

namespace ctxbroker::broker::cuda {

class Function : public DriverFunction {
 public:
  explicit Function(CUfunction handle);

  /// The handle, ready for a launch with this much dynamic shared memory.
  [[nodiscard]] CUfunction prepare(std::uint32_t shared_bytes);
  [[nodiscard]] CUfunction handle() const { return handle_; }

 private:
  [[nodiscard]] std::uint32_t attribute(CUfunction_attribute which) const;

  CUfunction handle_;
  std::uint32_t max_shared_bytes_;
};

/// As Driver::load().
[[nodiscard]] std::unique_ptr<DriverModule> load_module(Bytes image);

}  // namespace ctxbroker::broker::cuda

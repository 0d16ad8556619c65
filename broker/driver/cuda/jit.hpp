// The driver's compiler and linker.
#pragma once

#include <memory>

#include "broker/driver/cuda/api.hpp"
#include "broker/driver/driver.hpp"

namespace ctxbroker::broker::cuda {

/// Options in the driver's form. The driver writes to them until their module or linker is gone.
class JitOptions {
 public:
  /// Throws kInvalidValue for an option that is not plain.
  JitOptions(std::span<const ipc::JitOption> options, bool with_logs);
  JitOptions(const JitOptions&) = delete;

  [[nodiscard]] unsigned count() const { return static_cast<unsigned>(options_.size()); }
  [[nodiscard]] CUjit_option* options() { return options_.data(); }
  [[nodiscard]] void** values() { return values_.data(); }

  /// Fills in `log`, and then acts as check().
  void check(CUresult result, std::string_view action, JitLog& log) const;

 private:
  std::vector<CUjit_option> options_;
  std::vector<void*> values_;
  std::vector<char> info_;
  std::vector<char> error_;
};

[[nodiscard]] std::unique_ptr<DriverLinker> make_linker(std::span<const ipc::JitOption> options);

}  // namespace ctxbroker::broker::cuda

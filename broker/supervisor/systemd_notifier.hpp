#pragma once

#include <string>

namespace ctxbroker::broker {

/// The systemd that started this process, if one did and wants to hear from it.
class SystemdNotifier {
 public:
  /// Takes $NOTIFY_SOCKET out of the environment, so that no child has it.
  SystemdNotifier();

  /// `state` is as for sd_notify(3).
  void notify(const std::string& state) const;

 private:
  std::string address_;
};

}  // namespace ctxbroker::broker

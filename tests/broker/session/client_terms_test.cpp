#include "broker/session/client_terms.hpp"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "broker/collectives/remote/fabric/host_fabric.hpp"
#include "broker/driver/host/driver.hpp"

namespace ctxbroker::broker {
namespace {

using testing::ElementsAre;

/// The real priorities of streams that ask for 1, 0, -1, -2 and -100.
std::vector<int> priorities_of(ipc::Priority job) {
  const std::unique_ptr<Driver> driver = host::open_driver();
  WorkerState worker(*driver, {remote::open_host_fabric});
  const ClientTerms terms(worker, {.priority = job});
  std::vector<int> priorities{1, 0, -1, -2, -100};
  for (int& priority : priorities) priority = terms.stream_priority(priority);
  return priorities;
}

TEST(ClientTerms, GiveStreamsThatNeverOutrankThoseOfAMoreUrgentJob) {
  EXPECT_THAT(priorities_of(ipc::Priority::kLow), ElementsAre(0, 0, 0, 0, 0));
  EXPECT_THAT(priorities_of(ipc::Priority::kNormal), ElementsAre(-1, -1, -2, -3, -3));
  EXPECT_THAT(priorities_of(ipc::Priority::kHigh), ElementsAre(-4, -4, -5, -5, -5));
}

}  // namespace
}  // namespace ctxbroker::broker

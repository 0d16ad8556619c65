#include "broker/tenant.hpp"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "broker/host/driver.hpp"
#include "broker/links/host_fabric.hpp"

namespace ctxbroker::broker {
namespace {

using testing::ElementsAre;

/// The real priorities of streams that ask for 1, 0, -1, -2 and -100.
std::vector<int> priorities_of(ipc::Priority job) {
  const std::unique_ptr<Driver> driver = host::open_driver();
  Shared shared(*driver, {links::open_host_fabric});
  const ipc::Fd memory = ipc::create_shared_memory("test", sizeof(ipc::Control));
  const Tenant tenant(shared, 1, 1, {.job = {.priority = job}}, std::make_shared<Mailbox>(memory));
  std::vector<int> priorities{1, 0, -1, -2, -100};
  for (int& priority : priorities) priority = tenant.stream_priority(priority);
  return priorities;
}

TEST(Tenants, HaveStreamsThatNeverOutrankThoseOfAMoreUrgentJob) {
  EXPECT_THAT(priorities_of(ipc::Priority::kLow), ElementsAre(0, 0, 0, 0, 0));
  EXPECT_THAT(priorities_of(ipc::Priority::kNormal), ElementsAre(-1, -1, -2, -3, -3));
  EXPECT_THAT(priorities_of(ipc::Priority::kHigh), ElementsAre(-4, -4, -5, -5, -5));
}

}  // namespace
}  // namespace ctxbroker::broker

// How a broker finds the real NCCL.
#include "broker/collectives/remote/fabric/nccl_library.hpp"
#include "ipc/base/failure.hpp"
#include "tests/support/sandbox.hpp"

namespace ctxbroker::test {
namespace {

using testing::HasSubstr;

TEST(RealNccl, EachLibraryThatWillNotDoIsNamed) {
  try {
    std::ignore = broker::remote::load_nccl("/absent/libnccl.so.2\nlibm.so.6\n" +
                                            built("lib/ctxbroker/libnccl.so.2").string());
    FAIL() << "it loaded";
  } catch (const ipc::Failure& failure) {
    EXPECT_EQ(failure.code(), ipc::Code::kNotFound);
    for (const char* part : {"/absent/", "lacks nccl", "ctxbroker's own", "CTXBROKER_NCCL"}) {
      EXPECT_THAT(failure.what(), HasSubstr(part));
    }
  }
}

}  // namespace
}  // namespace ctxbroker::test

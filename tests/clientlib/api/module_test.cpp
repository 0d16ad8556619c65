// Loading code and launching its kernels.
#include <algorithm>
#include <fstream>
#include <numeric>
#include <string_view>

#include "test_kernels.hpp"
#include "tests/clientlib/api/harness.hpp"

extern "C" const std::byte test_cubin_begin[], test_cubin_end[];

namespace ctxbroker::test {
namespace {

constexpr std::string_view kStorePtx = R"(
.version 7.0
.target sm_75
.address_size 64
.visible .entry store(.param .u64 where, .param .u32 what) {
  .reg .u64 %address;
  .reg .u32 %value;
  ld.param.u64 %address, [where];
  ld.param.u32 %value, [what];
  cvta.to.global.u64 %address, %address;
  st.global.u32 [%address], %value;
  ret;
}
)";

class Modules : public EveryDriver {
 protected:
  /// The part of the embedded image that this driver runs.
  static std::span<const std::byte> code() {
    return on_gpu() ? test_kernels().cuda : test_kernels().host;
  }

  [[nodiscard]] std::filesystem::path write_file(std::span<const std::byte> bytes) const {
    std::filesystem::path path = folder() / "image";
    std::ofstream(path, std::ios::binary)
        .write(reinterpret_cast<const char*>(bytes.data()), std::ssize(bytes));
    return path;
  }
};
class Launches : public EveryDriver {};
CTXBROKER_ON_EVERY_DRIVER(Modules);
CTXBROKER_ON_EVERY_DRIVER(Launches);

/// Whether a freshly loaded test_kernels.cu runs.
testing::AssertionResult counts_up(const Session& session, const Module& module) {
  session.stream().launch(module.kernel("count_up"), {});
  return holds(session.stream(), module.global("counter"), 101);
}

TEST_P(Modules, LoadFromAFile) {
  const Session session(options());
  EXPECT_TRUE(counts_up(session, Module::from_file(session, write_file(code()))));
  EXPECT_TRUE(throws(ErrorCode::kNotFound, "absent.cubin",
                     [&] { (void)Module::from_file(session, folder() / "absent.cubin"); }));
  EXPECT_THROW((void)Module::from_file(session, folder()), Error);
  EXPECT_ERROR(kBadImage, Module::from_file(session, write_file({})));
}

TEST_P(Modules, DoNotNeedTheirImageOnceLoaded) {
  const Session session(options());
  Bytes image(code().begin(), code().end());
  const Module module(session, {.cuda = image, .host = image});
  std::ranges::fill(image, std::byte{0});
  EXPECT_TRUE(counts_up(session, module));
}

TEST_P(Modules, LoadFromACubin) {
  const Session session(options());
  if (!on_gpu() || session.info().compute_capability != CUBIN_ARCHITECTURE) {
    GTEST_SKIP() << "the cubin is for another device";
  }
  EXPECT_TRUE(counts_up(session, Module(session, {.cuda = {test_cubin_begin, test_cubin_end}})));
}

TEST_P(Modules, LoadFromPtxThatHasNoTerminator) {
  if (!on_gpu()) GTEST_SKIP() << "needs a GPU";
  const Client client(options());
  const std::string padded = std::string(kStorePtx) + "not PTX";
  const std::string_view ptx(padded.data(), kStorePtx.size());
  for (const Module& module :
       {Module::from_ptx(client.session, ptx),
        Module::from_file(client.session, write_file(std::as_bytes(std::span(ptx))))}) {
    const Tensor word = client.filled(1, 0);
    client.stream.launch(module.kernel("store"), {}, word, 42U);
    EXPECT_TRUE(holds(client.stream, word, 42));
  }
}

TEST_P(Modules, ReportWhatThePtxCompilerSaid) {
  if (!on_gpu()) GTEST_SKIP() << "needs a GPU";
  const Session session(options());
  std::string ptx(kStorePtx);
  ptx.replace(ptx.find("[what]"), 6, "[misspelt]");
  EXPECT_TRUE(
      throws(ErrorCode::kBadImage, "misspelt", [&] { (void)Module::from_ptx(session, ptx); }));
  EXPECT_TRUE(counts_up(session, Module(session, test_kernels())));
}

TEST_P(Modules, RefuseBadImagesAndTheSessionGoesOn) {
  const Session session(options());
  const Bytes noise = random_bytes(5000, 1);
  for (const auto bad : {std::span<const std::byte>(), std::span(noise), code().first(3),
                         code().first(100), code().first(code().size() / 2)}) {
    EXPECT_ERROR(kBadImage, Module(session, {.cuda = bad, .host = bad})) << bad.size() << " bytes";
  }
  const std::span<const std::byte> cubin(test_cubin_begin, test_cubin_end);
  EXPECT_ERROR(kBadImage, Module(session, {.cuda = cubin.first(cubin.size() / 2)}));
  const Image swapped{.cuda = test_kernels().host, .host = test_kernels().cuda};
  EXPECT_ERROR(kBadImage, Module(session, swapped));
  EXPECT_TRUE(counts_up(session, Module(session, test_kernels())));
}

TEST_P(Modules, NameWhatTheyDoNotHave) {
  const Client client(options());
  const Module& module = client.module;
  EXPECT_TRUE(throws(ErrorCode::kNotFound, "absent", [&] { (void)module.kernel("absent"); }));
  EXPECT_TRUE(throws(ErrorCode::kNotFound, "absent", [&] { (void)module.global("absent"); }));
  EXPECT_ERROR(kNotFound, module.kernel("counter"));
  EXPECT_ERROR(kNotFound, module.global("count_up"));
  EXPECT_ERROR(kInvalidArgument, Module().kernel("count_up"));
  EXPECT_TRUE(counts_up(client.session, module));
}

TEST_P(Modules, LetTheHostSetTheirVariables) {
  const Client client(options());
  const DeviceSpan counter = client.module.global("counter");
  EXPECT_EQ(counter.size, 4U);
  client.stream.fill(counter, 7U);
  client.stream.upload(client.module.global("increment"), Words{30});
  client.stream.launch(client.module.kernel("count_up"), {});
  EXPECT_TRUE(holds(client.stream, counter, 37));
}

TEST_P(Modules, HaveVariablesOfTheirOwnInEachLoadAndEachClient) {
  const Client client(options());
  EXPECT_TRUE(counts_up(client.session, client.module));
  for (int i = 0; i < 3; ++i) {
    EXPECT_TRUE(counts_up(client.session, Module(client.session, test_kernels())));
  }
  in_processes(3, [&](int) {
    const Client other(options());
    EXPECT_TRUE(counts_up(other.session, other.module));
  });
  EXPECT_TRUE(holds(client.stream, client.module.global("counter"), 101));
}

TEST_P(Modules, StayLoadedForTheirKernelsAndQueuedWork) {
  const Client client(options());
  for (const auto kind : Roadblock::kKinds) {
    SCOPED_TRACE(kind);
    const Tensor word = client.filled(1, 1);
    Kernel kernel = Module(client.session, test_kernels()).kernel("triple_and_add");
    Roadblock roadblock(client, client.stream, kind);
    client.stream.launch(kernel, {}, word, word.count(), 2U);
    kernel = Kernel();
    // The broker has seen the unload by the time it answers.
    EXPECT_EQ(client.session.memory().sessions, 1U);
    roadblock.lift();
    EXPECT_TRUE(holds(client.stream, word, 5));
  }
}

TEST(LaunchConfigs, RoundUpToWholeBlocks) {
  EXPECT_EQ(LaunchConfig::over(0).grid.x, 1U);
  EXPECT_EQ(LaunchConfig::over(256).grid.x, 1U);
  EXPECT_EQ(LaunchConfig::over(257).grid.x, 2U);
  EXPECT_EQ(LaunchConfig::over(100, 32).grid.x, 4U);
  EXPECT_EQ(LaunchConfig::over(100, 32).block.x, 32U);
}

TEST_P(Launches, RunEachThreadOfAThreeDimensionalGridOnce) {
  const Client client(options());
  const Tensor cells = client.filled(2UL * 3 * 4 * 5 * 6 * 7, 0);
  const Tensor sizes = client.filled(6, 0);
  client.stream.launch(client.module.kernel("worker_report"), {{2, 3, 4}, {5, 6, 7}}, cells, sizes);
  EXPECT_TRUE(holds(client.stream, cells, 1));
  EXPECT_EQ(client.stream.download<std::uint32_t>(sizes), (Words{2, 3, 4, 5, 6, 7}));
}

TEST_P(Launches, PassArgumentsOfEverySizeAndAlignment) {
  const Client client(options());
  const Tensor out(client.session, DType::kFloat64, {7});
  std::array<float, 500> table{};
  std::iota(table.begin(), table.end(), 1.0F);
  client.stream.launch(client.module.kernel("echo"), {}, std::int8_t{-3}, 2.5, std::uint8_t{200},
                       std::int16_t{-300}, table, true, out);
  EXPECT_EQ(client.stream.download<double>(out),
            (std::vector<double>{-3, 2.5, 200, -300, 1, 500, 1}));
}

TEST_P(Launches, WithWrongArgumentsAreRefusedAndChangeNothing) {
  const Client client(options());
  Stream& stream = client.stream;
  const Kernel& kernel = client.triple_and_add_kernel;
  const Tensor word = client.filled(1, 1);
  EXPECT_ERROR(kInvalidArgument, stream.launch(kernel, {}, word, 1UL));
  EXPECT_ERROR(kInvalidArgument, stream.launch(kernel, {}, word, 1UL, 0U, 0U));
  EXPECT_ERROR(kInvalidArgument, stream.launch(kernel, {}, word, 1U, 0UL));
  EXPECT_ERROR(kInvalidArgument, stream.launch(Kernel(), {}));
  EXPECT_TRUE(holds(stream, word, 1));
}

TEST_P(Launches, OfImpossibleSizesAreRefusedAndChangeNothing) {
  const Client client(options());
  const Tensor word = client.filled(1, 1);
  const auto launch = [&](const LaunchConfig& config) {
    client.stream.launch(client.triple_and_add_kernel, config, word, 1UL, 1U);
  };
  EXPECT_ERROR(kInvalidArgument, launch({.grid = 0}));
  EXPECT_ERROR(kInvalidArgument, launch({.grid = 1U << 31}));
  EXPECT_ERROR(kInvalidArgument, launch({.grid = {1, 65536}}));
  EXPECT_ERROR(kInvalidArgument, launch({.grid = {1, 1, 65536}}));
  EXPECT_ERROR(kInvalidArgument, launch({.block = {1, 0}}));
  EXPECT_ERROR(kInvalidArgument, launch({.block = 1025}));
  EXPECT_ERROR(kInvalidArgument, launch({.block = {32, 33}}));
  EXPECT_ERROR(kInvalidArgument, launch({.block = {1, 1, 65}}));
  EXPECT_ERROR(kInvalidArgument, launch({.block = {65536, 65536}}));
  EXPECT_ERROR(kInvalidArgument, launch({.shared_bytes = kMiB}));
  EXPECT_ERROR(kInvalidArgument, launch({.shared_bytes = 1UL << 32}));
  launch({.block = 1024});
  EXPECT_TRUE(holds(client.stream, word, 4));
}

TEST_P(Launches, GetMoreThan48KiBOfSharedMemoryWithNoSetUp) {
  if (!on_gpu()) GTEST_SKIP() << "needs a GPU";
  const Client client(options());
  const Kernel kernel = client.module.kernel("reverse_in_shared_memory");
  for (const std::size_t bytes : {kKiB, 64 * kKiB, 50 * kKiB}) {
    Words words(bytes / 4);
    std::iota(words.begin(), words.end(), 0U);
    const Buffer buffer(client.session, bytes);
    client.stream.upload(buffer, words);
    client.stream.launch(kernel, {.block = 256, .shared_bytes = bytes}, buffer,
                         static_cast<std::uint32_t>(words.size()));
    std::reverse(words.begin(), words.end());
    EXPECT_EQ(client.stream.download<std::uint32_t>(buffer), words);
  }
}

}  // namespace
}  // namespace ctxbroker::test

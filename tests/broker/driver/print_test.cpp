// The way of a GPU's printf from its arguments to text, with the host in the place of the handler.
#include <gmock/gmock.h>

#include <thread>

#include "broker/driver/cuda/output/print_format.hpp"
#include "broker/driver/cuda/output/print_reader.hpp"
#include "broker/driver/output_text.hpp"

namespace ctxbroker::broker::cuda {
namespace {

template <class... Arguments>
std::string encoded(const char* format, Arguments... arguments) {
  alignas(8) std::array<char, 256> packed{};
  [[maybe_unused]] std::size_t end = 0;
  ((end = ipc::round_up(end, sizeof arguments),
    std::ranges::copy(ipc::as_text(ipc::bytes_of(arguments)), &packed[end]),
    end += sizeof arguments),
   ...);
  std::string record;
  kernels::encode_print(format, sizeof...(arguments) > 0 ? packed.data() : nullptr,
                        [&](char byte) { record += byte; });
  return record;
}

template <class... Arguments>
std::string printed(const char* format, Arguments... arguments) {
  std::string text;
  format_print(ipc::text_bytes(encoded(format, arguments...)), text, ~std::size_t{0});
  return text;
}

TEST(PrintFormat, ConversionsAreThoseOfC) {
  EXPECT_EQ(printed("%d %lld %u %zu", -1, -2LL, -1, 1UL << 40), "-1 -2 4294967295 1099511627776");
  EXPECT_EQ(printed("%hd %hhu %#o %X %c%3c", 65535, 257, 8, 171, +'a', +'b'), "-1 1 010 AB a  b");
  EXPECT_EQ(printed("%08.3f|% .1E|%G|%a", 2.5, 1234.0, 1e-10, 1.0),
            "0002.500| 1.2E+03|1E-10|0x1p+0");
  EXPECT_EQ(printed("%*.*f|%*d|%.*d|%10d", 6, 1, 2.0, -3, 1, -1, 0, 5), "   2.0|1  |0|         5");
  EXPECT_EQ(printed("%5s|%-5s|%.1s|%s|", "ab", "cd", "ef", ""), "   ab|cd   |e||");
  EXPECT_EQ(printed("%s %p 100%%", static_cast<const char*>(nullptr), 0xabcUL),
            "(null) 0xabc 100%");
}

TEST(PrintFormat, BadFormatsAreHarmless) {
  EXPECT_EQ(printed("%n %y %1$d %d", 7), "%n %y %1$d 7");
  EXPECT_EQ(printed("ends in %-0"), "ends in %-0");
  EXPECT_EQ(printed("%d %s"), "0 (null)");
  EXPECT_EQ(printed("%99999999999999d", 1).size(), kMaxPrintWidth);
  EXPECT_EQ(printed("%*s", INT32_MIN, "a").size(), kMaxPrintWidth);
  EXPECT_EQ(printed("%.99999f", 1e308).size(), 310U + kMaxPrintWidth);
}

class Ring : public testing::Test {
 protected:
  /// Takes room for the text, and returns what finishes its record.
  std::function<void()> begin(const char* text) {
    std::string record = encoded(text);
    record.resize(ipc::round_up(record.size(), 4));
    const auto size = static_cast<std::uint32_t>(record.size() + 4);
    return [this, record, size, start = std::exchange(placed, placed + size)] {
      for (std::size_t i = 0; i < record.size(); ++i)
        ring->bytes[(start + 4 + i) % kernels::kPrintRingBytes] =
            static_cast<std::uint8_t>(record[i]);
      std::atomic_ref(ring->finished_bytes) += size;
      std::atomic_ref(
          *reinterpret_cast<std::uint32_t*>(&ring->bytes[start % kernels::kPrintRingBytes])) = size;
    };
  }

  std::unique_ptr<kernels::PrintRing> ring = std::make_unique<kernels::PrintRing>();
  PrintReader reader{*ring};
  std::uint64_t placed = 0;
};

TEST_F(Ring, ARecordMayWrap) {
  placed = ring->consumed_bytes = ring->finished_bytes = kernels::kPrintRingBytes - 8;
  begin("over the edge")();
  ring->dropped = 1;
  EXPECT_EQ(reader.take(), "over the edge\n" + std::string(kDroppedPrintsLine));
  EXPECT_EQ(reader.take(), "");
  EXPECT_EQ(ring->consumed_bytes, placed);
}

TEST_F(Ring, AnUnfinishedRecordDoesNotHideAFinishedOne) {
  const std::function<void()> finish_first = begin("first ");
  EXPECT_EQ(reader.take(), "");
  begin("second")();
  const std::jthread writer([&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    finish_first();
  });
  EXPECT_EQ(reader.take(), "first second");
}

TEST_F(Ring, StrayWritesAreHarmless) {
  std::ranges::fill(ring->bytes, 0xff);
  ring->finished_bytes = 1ULL << 50;
  EXPECT_EQ(reader.take(), "");
}

}  // namespace
}  // namespace ctxbroker::broker::cuda

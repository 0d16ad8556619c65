#include <gmock/gmock.h>

#include "broker/image/fatbin.hpp"
#include "broker/image/image_facts.hpp"
#include "ipc/nvidia/image.hpp"
#include "plain_kernels.hpp"
#include "tests/broker/image/samples.hpp"

namespace ctxbroker::broker {
namespace {

namespace samples = test::samples;
using Kind = FatbinChoice::Kind;
using testing::HasSubstr;
using testing::Pair;

struct Entry {
  std::string_view payload;
  std::uint32_t architecture;
  std::uint64_t flags = 0;
  std::uint16_t kind = 2;
};
constexpr std::uint64_t kExact = 0x100000, kFamily = 0x200000;

/// The payload that a GPU gets from a fatbin of these entries.
std::string chosen(std::initializer_list<Entry> entries, std::uint32_t gpu) {
  std::vector<std::byte> body;
  for (const auto& [payload, architecture, flags, kind] : entries) {
    ipc::append(body, ipc::bytes_of(ipc::FatbinEntry{kind, 0x101, 64, payload.size()}));
    ipc::append(body, ipc::bytes_of(std::array<std::uint32_t, 6>{0, 0, 0, architecture}));
    ipc::append(body, ipc::bytes_of(std::array<std::uint64_t, 3>{flags}));
    ipc::append(body, ipc::text_bytes(payload));
  }
  std::vector<std::byte> fatbin;
  ipc::append(fatbin, ipc::bytes_of(ipc::FatbinHeader{0xba55ed50, 1, 16, body.size()}));
  ipc::append(fatbin, body);
  const FatbinChoice choice = choose_from_fatbin(fatbin, gpu);
  if (choice.kind != Kind::kCubin) return choice.kind == Kind::kPtx ? "(ptx)" : "(unknown)";
  return std::string(ipc::as_text(choice.cubin));
}

TEST(Fatbin, TheNewestCubinOfTheSameMajorVersionWins) {
  const std::initializer_list<Entry> entries{{"86", 86},           {"80", 80},
                                             {"text", 89, 0, 1},   {"90a", 90, kExact},
                                             {"90", 90},           {"100f", 100, kFamily},
                                             {"100a", 100, kExact}};
  for (const auto& [gpu, expected] : {std::pair(75U, "(unknown)"),
                                      {80U, "80"},
                                      {87U, "86"},
                                      {89U, "86"},
                                      {90U, "90a"},
                                      {100U, "100a"},
                                      {103U, "100f"},
                                      {120U, "(ptx)"}})
    EXPECT_EQ(chosen(entries, gpu), expected) << gpu;
}

TEST(Fatbin, WhatIsInDoubtIsLeftToTheDriver) {
  EXPECT_EQ(chosen({{"one", 90}, {"two", 90}}, 90), "(unknown)");
  EXPECT_EQ(chosen({{"cubin", 90}, {"other kind", 90, 0, 8}}, 90), "(unknown)");
  EXPECT_EQ(chosen({{"not zstd", 90, 0x8000}}, 90), "(unknown)");
  EXPECT_EQ(chosen({{"text", 90, kExact, 1}}, 100), "(unknown)");
  EXPECT_EQ(choose_from_fatbin(samples::zstd.first(200), 90).kind, Kind::kUnknown);
}

TEST(Fatbin, EachPackingGivesTheSameKernels) {
  EXPECT_LT(samples::lz4.size(), samples::unpacked.size());
  const ImageFacts expected = read_image_facts(samples::plain).value();
  for (const ipc::Bytes fatbin : {samples::zstd, samples::lz4, samples::unpacked})
    EXPECT_EQ(read_image_facts(choose_from_fatbin(fatbin, 90).cubin).value().kernels,
              expected.kernels);
  for (const std::uint32_t gpu : {80U, 89U, 103U}) {
    const ImageFacts facts = read_image_facts(choose_from_fatbin(samples::zstd, gpu).cubin).value();
    EXPECT_EQ(facts.kernels, expected.kernels) << gpu;
    EXPECT_EQ(facts.variable, "") << gpu;
  }
  EXPECT_EQ(choose_from_fatbin(samples::zstd, 120).kind, Kind::kPtx);
}

TEST(Fatbin, AnEntryThatUnpacksPastTheLimitIsRefused) {
  for (const ipc::Bytes fatbin : {samples::zstd, samples::lz4}) {
    EXPECT_THAT([&] { std::ignore = choose_from_fatbin(fatbin, 90, 1000); },
                testing::ThrowsMessage<Failure>(HasSubstr("unpacks to")));
  }
}

TEST(ImageFacts, StringsEmptyObjectsAndTablesAreNoVariables) {
  const std::string_view bytes = ipc::as_text(samples::plain);
  for (const char* name : {"$str", "__cudart_i2opi_f", "piecewise_construct"})
    EXPECT_NE(bytes.find(name), std::string_view::npos) << name;
  EXPECT_EQ(read_image_facts(samples::plain).value().variable, "");
}

TEST(ImageFacts, AnyOtherVariableCounts) {
  for (const ipc::Bytes cubin : {samples::one_byte, samples::constant, samples::static_local})
    EXPECT_THAT(read_image_facts(cubin).value().variable, HasSubstr("state"));
}

TEST(ImageFacts, EachKernelHasTheServicesThatItCalls) {
  EXPECT_THAT(read_image_facts(samples::plain).value().kernels,
              testing::ElementsAre(Pair("aligns", kDeviceHeap), Pair("allocates", kDeviceHeap),
                                   Pair("asserts", kDeviceOutput), Pair("plain", 0),
                                   Pair("prints", kDeviceOutput)));
}

TEST(ImageFacts, CodeThatMustBeLinkedOrIsCutShortIsNotUnderstood) {
  EXPECT_FALSE(read_image_facts(samples::relocatable));
  EXPECT_FALSE(read_image_facts(samples::plain.first(1000)));
}

TEST(ImageFacts, AHostBuildIsReadToo) {
  const ImageFacts facts = read_image_facts(plain_kernels().host).value();
  EXPECT_EQ(facts.variable, "");
  EXPECT_EQ(facts.kernels.size(), 3U);
}

}  // namespace
}  // namespace ctxbroker::broker

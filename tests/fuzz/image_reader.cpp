// The broker's own reading of fatbins and ELF files.
#include "broker/image/fatbin.hpp"
#include "broker/image/image_facts.hpp"
#include "tests/broker/image/samples.hpp"
#include "tests/fuzz/fuzz.hpp"

namespace ctxbroker::fuzz {
namespace {

constexpr std::size_t kMostBytes = 1 << 20;

void read_facts(Bytes file) {
  const std::optional<broker::ImageFacts> facts = broker::read_image_facts(file);
  if (!facts) return;
  const auto is_in_file = [&](std::string_view name) {
    return ipc::as_text(file).find(name) != std::string_view::npos;
  };
  expect(facts->variable == "?" || is_in_file(facts->variable), "a variable's name is the file's");
  std::size_t bytes = 0;
  for (const auto& [name, services] : facts->kernels) bytes += name.size();
  expect(bytes <= 4 * file.size(), "the facts are in proportion to the file");
}

void run(Bytes bytes) {
  read_facts(bytes);
  for (const std::uint32_t gpu : {86U, 90U, 100U}) {
    broker::FatbinChoice choice;
    if (!succeeds([&] { choice = broker::choose_from_fatbin(bytes, gpu, kMostBytes); })) continue;
    expect(choice.cubin.size() <= std::max(kMostBytes, bytes.size()),
           "unpacking keeps to its limit");
    expect(choice.cubin.empty() != (choice.kind == broker::FatbinChoice::Kind::kCubin),
           "a choice has a cubin if it says so");
    read_facts(choice.cubin);
  }
}

std::vector<Blob> seeds() {
  using namespace test::samples;
  std::vector<Blob> all;
  for (const Bytes sample : {zstd, lz4, unpacked, plain, one_byte, constant, relocatable})
    all.emplace_back(sample.begin(), sample.end());
  return all;
}

}  // namespace

const Target kImageReader{"image_reader", run, seeds, 3000};

}  // namespace ctxbroker::fuzz

// The broker's own reading and rewriting of fatbins and ELF files.
#include "broker/driver/cubin_variables.hpp"
#include "broker/driver/cuda/output/print_format.hpp"
#include "broker/driver/cuda/output/redirection.hpp"
#include "broker/image/fatbin.hpp"
#include "broker/image/image_facts.hpp"
#include "tests/broker/image/samples.hpp"
#include "tests/fuzz/fuzz.hpp"

namespace ctxbroker::fuzz {
namespace {

constexpr std::size_t kMostBytes = 1 << 20;

void redirect(Bytes file) {
  const auto redirected = broker::cuda::redirect_output(file, {0x7000'0000'1000, 0x7000'0000'2000});
  expect(!redirected || redirected->cubin.size() <= 32 * file.size(),
         "a redirected cubin is in proportion to the file");
}

void move_variables(Bytes file, std::uint64_t storage_bytes) {
  constexpr ipc::Address kStorage = 0x6000'0000'0000;
  broker::MovedVariables moved;
  expect(succeeds([&] { moved = broker::move_variables(file, kStorage); }),
         "variables that the facts have room for can be moved");
  expect(moved.bytes == storage_bytes && moved.initial_values.size() <= storage_bytes,
         "the variables fill their storage");
  for (const auto& [name, place] : moved.places) {
    expect(place.address >= kStorage && place.address + place.size <= kStorage + storage_bytes,
           "each variable lies in the storage");
  }
  redirect(moved.cubin);
}

void read_facts(Bytes file) {
  redirect(file);
  const std::optional<broker::ImageFacts> facts = broker::read_image_facts(file);
  if (!facts) return;
  const auto is_in_file = [&](std::string_view name) {
    return ipc::as_text(file).find(name) != std::string_view::npos;
  };
  expect(facts->variable == "?" || is_in_file(facts->variable), "a variable's name is the file's");
  std::size_t bytes = 0;
  for (const auto& [name, services] : facts->kernels) bytes += name.size();
  expect(bytes <= 4 * file.size(), "the facts are in proportion to the file");
  expect(facts->storage_bytes == 0 || facts->not_restorable.empty(),
         "only a restorable image asks for storage");
  if (facts->storage_bytes > 0 && broker::ElfFile(file).header.e_machine == EM_CUDA)
    move_variables(file, facts->storage_bytes);
}

/// Any kernel can write to the ring that holds these.
void format_as_print(Bytes record) {
  std::string text;
  broker::cuda::format_print(record, text, kMostBytes);
  expect(text.size() <= kMostBytes + record.size() + std::size_t{2} * broker::cuda::kMaxPrintWidth,
         "a print's text keeps to its limit");
}

void run(Bytes bytes) {
  format_as_print(bytes);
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
  for (const Bytes sample : {zstd, lz4, unpacked, plain, one_byte, constant, relocatable, linked,
                             pointers, pointers_sm75, pointers_sm120})
    all.emplace_back(sample.begin(), sample.end());
  ipc::append(all.emplace_back(), ipc::text_bytes("%-*1234.3s\1text%%%#08llx12345678%hhd1234%g"));
  return all;
}

}  // namespace

const Target kImageReader{"image_reader", run, seeds, 3000};

}  // namespace ctxbroker::fuzz

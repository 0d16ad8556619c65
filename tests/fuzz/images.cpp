// Code images: where each ends, how a module's blob is split, and which the host driver takes.
#include <elf.h>

#include "ipc/nvidia/image.hpp"
#include "tests/fuzz/rig.hpp"

namespace ctxbroker::fuzz {
namespace {

void measure(Bytes bytes) {
  ipc::ImageExtent extent{};
  if (!succeeds([&] { extent = ipc::measure_image(bytes.data(), bytes.size()); })) return;
  expect(extent.size <= bytes.size(), "an image ends within its bytes");

  // A client is given no length. A sanitizer sees it read past this copy.
  Blob copy(bytes.begin(), bytes.begin() + static_cast<std::ptrdiff_t>(extent.size));
  const bool text = extent.kind == ipc::ImageKind::kText;
  if (text) copy.emplace_back();
  const ipc::ImageExtent again = ipc::measure_image(copy.data());
  expect(again.kind == extent.kind && again.size == extent.size, "a client measures the same");
  if (text) return;
  expect(!succeeds([&] { std::ignore = ipc::measure_image(copy.data(), copy.size() - 1); }),
         "an image that is cut short is refused");
}

void load(Bytes bytes) {
  static TameDriver driver;
  static broker::WorkerState worker(driver, {});
  thread_local Guest guest(worker);
  bytes = bytes.first(std::min(bytes.size(), ipc::kMaxInlineBytes));
  guest.execute(ipc::Opcode::kBlobWrite, join(ipc::BlobWrite{}, ipc::as_text(bytes)));
  Reader reply(guest.execute(ipc::Opcode::kModuleLoad, join(ipc::ModuleLoad{1})));
  expect(!reply.empty() && !guest.left(), "a bad image fails only its load");
  if (reply.take<ipc::JitResult>().code == ipc::Code::kOk) {
    guest.execute(ipc::Opcode::kModuleUnload, join(ipc::ModuleUnload{1}));
  }
}

void run(Bytes bytes) {
  measure(bytes);
  load(bytes);
}

Blob fatbin(std::string_view payload) {
  const Blob entry = join(std::uint16_t{1}, std::uint16_t{1}, 16, payload.size(), payload);
  return join(0xba55ed50, std::uint16_t{1}, std::uint16_t{16}, 2 * entry.size(), entry, entry);
}

Blob elf(std::uint16_t machine, std::uint16_t sections) {
  constexpr std::uint64_t kSections = sizeof(Elf64_Ehdr) + sizeof(Elf64_Phdr);
  constexpr std::uint64_t kData = kSections + 3 * sizeof(Elf64_Shdr);
  return join(Elf64_Ehdr{.e_ident = {0x7f, 'E', 'L', 'F'},
                         .e_machine = machine,
                         .e_phoff = sizeof(Elf64_Ehdr),
                         .e_shoff = kSections,
                         .e_phnum = 1,
                         .e_shnum = sections},
              Elf64_Phdr{.p_offset = kData, .p_filesz = 2}, Elf64_Shdr{.sh_size = 3},
              Elf64_Shdr{.sh_type = SHT_PROGBITS, .sh_offset = kData, .sh_size = 4},
              Elf64_Shdr{.sh_type = SHT_NOBITS, .sh_offset = kData, .sh_size = 1 << 20}, "code");
}

std::vector<Blob> seeds() {
  return {join(".version 8.0\n", '\0'),
          fatbin("code"),
          join(fatbin("one"), fatbin("two"), elf(EM_CUDA, 3)),
          elf(EM_CUDA, 3),
          elf(EM_CUDA, 0),
          elf(EM_X86_64, 3)};
}

}  // namespace

const Target kImages{"images", run, seeds, 3000};

}  // namespace ctxbroker::fuzz

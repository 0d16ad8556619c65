// Traces a driver's exported symbols, and its answers to cuGetProcAddress.
#include <dlfcn.h>
#include <elf.h>

#include <cctype>
#include <fstream>
#include <map>
#include <vector>

#include "tests/clientlib/cuda/symbol_table.hpp"
#include "tests/clientlib/cuda/trace/trace.hpp"

namespace ctxbroker::test {
namespace {

template <class T>
std::vector<T> read_array(std::ifstream& file, std::size_t offset, std::size_t bytes) {
  std::vector<T> values(bytes / sizeof(T));
  file.seekg(static_cast<std::streamoff>(offset));
  file.read(reinterpret_cast<char*>(values.data()), static_cast<std::streamsize>(bytes));
  return values;
}

std::set<std::string> exported_calls() {
  Dl_info library{};
  dladdr(require_symbol("cuInit"), &library);
  std::ifstream file(library.dli_fname, std::ios::binary);
  file.exceptions(std::ios::failbit);
  const auto header = read_array<Elf64_Ehdr>(file, 0, sizeof(Elf64_Ehdr)).front();
  const auto sections =
      read_array<Elf64_Shdr>(file, header.e_shoff, header.e_shnum * sizeof(Elf64_Shdr));
  std::set<std::string> calls;
  for (const Elf64_Shdr& section : sections) {
    if (section.sh_type != SHT_DYNSYM) continue;
    const Elf64_Shdr& strings = sections.at(section.sh_link);
    const auto names = read_array<char>(file, strings.sh_offset, strings.sh_size);
    for (const auto& symbol : read_array<Elf64_Sym>(file, section.sh_offset, section.sh_size)) {
      const std::string name = &names.at(symbol.st_name);
      if (symbol.st_shndx != SHN_UNDEF && name.starts_with("cu") && std::isupper(name[2]) != 0) {
        calls.insert(name);
      }
    }
  }
  return calls;
}

/// What `name` resolves to, at each version where that changes.
std::map<int, void*> changes_of(const std::string& name, cuuint64_t flags, int first_version) {
  const auto look_up = CU(cuGetProcAddress);
  std::map<int, void*> changes;
  void* previous = nullptr;
  for (int version = first_version; version <= 13000; version += version % 1000 == 90 ? 910 : 10) {
    void* function = nullptr;
    if (look_up(name.c_str(), &function, version, flags, nullptr) != CUDA_SUCCESS) {
      function = nullptr;
    }
    if (function != previous) changes[version] = previous = function;
  }
  return changes;
}

/// NVIDIA's driver may give out functions that it does not export. Those have no name.
std::string names_of(const std::map<int, void*>& changes, const std::set<std::string>& candidates) {
  std::string names;
  for (const auto& [version, function] : changes) {
    std::string found = function == nullptr ? " none" : "";
    for (const std::string& candidate : candidates) {
      if (function != nullptr &&
          (behind_stub(candidate) == function || find_symbol(candidate.c_str()) == function)) {
        found += " " + candidate;
      }
    }
    if (found.empty()) return "not exported";
    names += found;
  }
  return "symbols" + names;
}

}  // namespace

void trace_exports() {
  begin_unit("exports");
  for (const std::string& name : exported_calls()) {
    trace_code({name}, [] { return CUDA_SUCCESS; });
  }
}

void trace_lookups() {
  std::map<std::string, std::set<std::string>> symbols;
  for (const TableRow& row : symbol_table()) {
    symbols[row.base_name()].insert({row.symbol, row.per_thread_symbol()});
  }
  begin_unit("lookups");
  for (const auto& entry : symbols) {
    for (const bool per_thread : {false, true}) {
      const std::string words = per_thread ? "per-thread stream" : "legacy stream";
      std::map<int, void*> changes;
      trace({entry.first, words, "", "ANY"}, [&] {
        // Per-thread streams came with CUDA 7.0.
        changes = per_thread
                      ? changes_of(entry.first, CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM, 7000)
                      : changes_of(entry.first, CU_GET_PROC_ADDRESS_LEGACY_STREAM, 2000);
        std::string versions = "versions";
        for (const auto& change : changes) versions += " " + std::to_string(change.first);
        return versions;
      });
      trace({entry.first, words, "", "ANY"}, [&] { return names_of(changes, entry.second); });
    }
  }
}

}  // namespace ctxbroker::test

// Prints how a libcuda answers a fixed series of calls, for comparison with another.
#include <iostream>
#include <vector>

#include "tests/clientlib/cuda/trace/trace.hpp"

namespace {

constexpr const char* kUsage = R"(Usage: driver_trace LIBCUDA MODE
  random FIRST END  the sequences of calls for the seeds from FIRST up to END
  edges [ROW...]    the table of invalid and unusual calls, but for these rows
  exports           the symbols that the library exports
  lookups           what cuGetProcAddress gives for every name and version
)";

int run(const char* library, const std::string& mode, const std::vector<std::size_t>& numbers) {
  using namespace ctxbroker::test;
  open_driver(library);
  if (mode == "random" && numbers.size() == 2) {
    for (auto seed = numbers[0]; seed < numbers[1]; ++seed) trace_sequence(seed);
  } else if (mode == "edges") {
    trace_edges({numbers.begin(), numbers.end()});
  } else if (mode == "exports") {
    trace_exports();
  } else if (mode == "lookups") {
    trace_lookups();
  } else {
    std::cerr << kUsage;
    return 2;
  }
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 3) {
    std::cerr << kUsage;
    return 2;
  }
  try {
    std::vector<std::size_t> numbers;
    for (int i = 3; i < argc; ++i) numbers.push_back(std::stoul(argv[i]));
    return run(argv[1], argv[2], numbers);
  } catch (const std::exception& error) {
    std::cout.flush();
    std::cerr << "driver_trace: " << error.what() << '\n';
    std::_Exit(1);  // Queued work may still use memory that has been freed.
  }
}

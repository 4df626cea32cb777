// libFuzzer's entry points. ZEROD_FUZZ_TARGET names the target; without it, the names are listed.
// ZEROD_FUZZ_SEEDS names a folder for its seeds.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <random>
#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "tests/fuzz/targets.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace {

const zerod::fuzz::Target* chosen = nullptr;

// Values that changes of single bytes seldom reach.
constexpr std::string_view kEdges[] = {"0",
                                       "1",
                                       "-1",
                                       "255",
                                       "65536",
                                       "4194304",
                                       "10000000",
                                       "2147483647",
                                       "2147483648",
                                       "4294967296",
                                       "9007199254740993",
                                       "9223372036854775807",
                                       "-9223372036854775808",
                                       "18446744073709551615",
                                       "0.5",
                                       "1e15",
                                       "1e38",
                                       "1e308",
                                       "5e-324",
                                       "null",
                                       "true",
                                       "[]",
                                       "{}",
                                       "\"\"",
                                       "\"auto\""};

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  const char* name = std::getenv("ZEROD_FUZZ_TARGET");
  for (const zerod::fuzz::Target* target : zerod::fuzz::Targets()) {
    if (name == nullptr) std::cout << target->name << "\n";
    if (name != nullptr && target->name == name) chosen = target;
  }
  if (chosen == nullptr) std::exit(name == nullptr ? 0 : 2);
  if (const char* dir = std::getenv("ZEROD_FUZZ_SEEDS")) {
    int count = 0;
    for (const std::string& seed : chosen->seeds()) {
      std::ofstream(std::filesystem::path(dir) / absl::StrCat("seed-", ++count)) << seed;
    }
  }
  return 0;
}

// One time in four, puts one of kEdges in the place of a number or a null.
extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  std::minstd_rand random(seed);
  if (size == 0 || random() % 4 != 0) return LLVMFuzzerMutate(data, size, max_size);
  std::string text(data, data + size);
  const size_t from = random() % size;
  const size_t null = text.find("null", from);
  const size_t begin = std::min(null, text.find_first_of("0123456789", from));
  if (begin == std::string::npos) return LLVMFuzzerMutate(data, size, max_size);
  const size_t length = begin == null ? 4 : text.find_first_not_of("0123456789.e-", begin) - begin;
  text.replace(begin, length, kEdges[random() % std::size(kEdges)]);
  return text.copy(reinterpret_cast<char*>(data), max_size);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  chosen->run({reinterpret_cast<const char*>(data), size}).IgnoreError();
  return 0;
}

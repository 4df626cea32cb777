// Checksums and fingerprints. Their values are stored, so they must never change.

#ifndef ZEROD_STORAGE_HASHER_H_
#define ZEROD_STORAGE_HASHER_H_

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

struct XXH3_state_s;

namespace zerod {

// XXH3's 64-bit hash, as `xxhsum -H3` prints it.
uint64_t Checksum(std::string_view bytes);

// XXH3's 128-bit hash of a stream of bytes.
class Hasher {
 public:
  Hasher();

  void Add(std::string_view bytes);
  // 32 digits, as `xxhsum -H2` prints them.
  std::string Hex() const;

 private:
  struct Free {
    void operator()(XXH3_state_s* state) const;
  };
  std::unique_ptr<XXH3_state_s, Free> state_;
};

}  // namespace zerod

#endif  // ZEROD_STORAGE_HASHER_H_

// Owns a file descriptor, or none if it is given a negative one.

#ifndef ZEROD_STORAGE_DESCRIPTOR_H_
#define ZEROD_STORAGE_DESCRIPTOR_H_

#include <unistd.h>

#include <utility>

namespace zerod {

class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (valid()) close(number_);
  }

  bool valid() const { return number_ >= 0; }
  int get() const { return number_; }
  // Leaves it open.
  int Release() { return std::exchange(number_, -1); }

 private:
  int number_;
};

}  // namespace zerod

#endif  // ZEROD_STORAGE_DESCRIPTOR_H_

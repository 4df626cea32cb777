// The exceptions that zerod throws.

#ifndef ZEROD_ERROR_H_
#define ZEROD_ERROR_H_

#include <stdexcept>

namespace zerod {

// The base of all that zerod throws. LibTorch's own exceptions pass through unchanged.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A wrong config, argument or order of calls.
class UsageError : public Error {
 public:
  using Error::Error;
};

// A peer died or cannot be reached. Its own error, if it had one, is the first cause.
class PeerLostError : public Error {
 public:
  using Error::Error;
};

// The gradients stay non-finite: at the least loss scale, or for too many steps in a row. Every
// rank throws it from the same Step().
class DivergedError : public Error {
 public:
  using Error::Error;
};

// A checkpoint could not be written. Every rank throws it, and the training can go on.
class SaveError : public Error {
 public:
  using Error::Error;
};

// There is nothing to load: no such tag, or no checkpoint at all.
class NoCheckpointError : public Error {
 public:
  using Error::Error;
};

// There are checkpoints, but none that was asked for is intact.
class DamagedCheckpointError : public Error {
 public:
  using Error::Error;
};

}  // namespace zerod

#endif  // ZEROD_ERROR_H_

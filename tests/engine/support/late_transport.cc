#include "tests/engine/support/late_transport.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cstring>
#include <span>
#include <stdexcept>
#include <utility>

namespace zerod {
namespace {

// All ones is a NaN in every floating type.
constexpr unsigned char kPoison = 0xff;

std::span<unsigned char> Bytes(const Message& message) {
  return {static_cast<unsigned char*>(message.data.data_ptr()), message.data.nbytes()};
}

std::vector<Message> Copies(std::vector<Message> messages) {
  for (Message& message : messages) message.data = message.data.clone();
  return messages;
}

class LateTransfer : public Transfer {
 public:
  LateTransfer(Transport& inner, std::vector<Message> sends, std::vector<Message> receives, int tag)
      : sends_(std::move(sends)),
        receives_(std::move(receives)),
        sent_(Copies(sends_)),
        received_(Copies(receives_)),
        inner_(inner.Start(sent_, received_, tag)) {
    for (const Message& message : receives_) {
      std::memset(Bytes(message).data(), kPoison, Bytes(message).size());
    }
  }

  void Wait() override {
    inner_->Wait();
    for (size_t i = 0; i < sends_.size(); ++i) {
      if (std::memcmp(Bytes(sends_[i]).data(), Bytes(sent_[i]).data(), Bytes(sent_[i]).size()) !=
          0) {
        throw std::logic_error("a buffer was changed while it was being sent");
      }
    }
    for (size_t i = 0; i < receives_.size(); ++i) {
      const std::span<unsigned char> bytes = Bytes(receives_[i]);
      // Every byte equals the next, and so the first.
      if (bytes[0] != kPoison || std::memcmp(&bytes[0], &bytes[0] + 1, bytes.size() - 1) != 0) {
        throw std::logic_error("a buffer was written while it was being received");
      }
      std::memcpy(bytes.data(), Bytes(received_[i]).data(), bytes.size());
    }
  }

 private:
  std::vector<Message> sends_;
  std::vector<Message> receives_;
  std::vector<Message> sent_;
  std::vector<Message> received_;
  std::unique_ptr<Transfer> inner_;
};

class LateTransport : public Transport {
 public:
  explicit LateTransport(std::unique_ptr<Transport> inner) : inner_(std::move(inner)) {}

  int rank() const override { return inner_->rank(); }
  int size() const override { return inner_->size(); }
  at::Device device() const override { return inner_->device(); }

  std::unique_ptr<Transfer> Start(std::vector<Message> sends, std::vector<Message> receives,
                                  int tag) override {
    return std::make_unique<LateTransfer>(*inner_, std::move(sends), std::move(receives), tag);
  }

 private:
  std::unique_ptr<Transport> inner_;
};

}  // namespace

std::unique_ptr<Transport> MakeLate(std::unique_ptr<Transport> inner) {
  return std::make_unique<LateTransport>(std::move(inner));
}

}  // namespace zerod

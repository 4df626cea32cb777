#include "engine/comm/tree_reduction.h"

#include <ATen/ATen.h>

#include <cstring>
#include <string>
#include <utility>
#include <vector>

#include "zerod/error.h"

namespace zerod {
namespace {

// A message is an error's text, which is empty if there is none, and then the value.
constexpr int64_t kErrorBytes = 256;

class TreeReduction : public Transfer {
 public:
  TreeReduction(Transport& transport, at::Tensor value, Combine combine, int tag)
      : transport_(transport), value_(std::move(value)), combine_(std::move(combine)), tag_(tag) {
    const int rank = transport.rank();
    for (int child = 2 * rank + 2; child < std::min(2 * rank + 4, transport.size()); ++child) {
      children_.push_back(Expect(child));
    }
    parent_ = Expect(rank < 2 ? 1 - rank : rank / 2 - 1);
    if (children_.empty()) Send(parent_.peer);
  }

  void Wait() override {
    for (const Link& child : children_) Receive(child, /*is_result=*/false);
    if (!children_.empty()) Send(parent_.peer);
    Receive(parent_, /*is_result=*/transport_.rank() >= 2);
    const std::string error = error_;
    for (const Link& child : children_) Send(child.peer);
    for (const std::unique_ptr<Transfer>& send : sends_) Attempt([&] { send->Wait(); });
    if (!error.empty()) throw PeerLostError(error);
  }

 private:
  struct Link {
    int peer = 0;
    at::Tensor message;
    std::unique_ptr<Transfer> transfer;  // Null if it could not be started.
  };

  template <typename Function>
  bool Attempt(const Function& function) {
    try {
      function();
      return true;
    } catch (const PeerLostError& error) {
      if (error_.empty()) error_ = error.what();
      return false;
    }
  }

  at::Tensor ValueIn(const at::Tensor& message) const {
    return message.slice(0, kErrorBytes).view(value_.scalar_type()).view(value_.sizes());
  }

  at::Tensor NewMessage() const {
    at::Tensor message = at::zeros(kErrorBytes + static_cast<int64_t>(value_.nbytes()), at::kByte);
    char* const bytes = static_cast<char*>(message.data_ptr());
    error_.copy(bytes, kErrorBytes - 1);
    std::memcpy(bytes + kErrorBytes, value_.const_data_ptr(), value_.nbytes());
    return message;
  }

  Link Expect(int peer) {
    Link link{peer, NewMessage()};
    Attempt([&] { link.transfer = transport_.Start({}, {{peer, link.message}}, tag_); });
    return link;
  }

  void Send(int peer) {
    Attempt([&] { sends_.push_back(transport_.Start({{peer, NewMessage()}}, {}, tag_)); });
  }

  void Receive(const Link& link, bool is_result) {
    if (!link.transfer || !Attempt([&] { link.transfer->Wait(); })) return;
    if (error_.empty()) error_ = static_cast<const char*>(link.message.const_data_ptr());
    if (is_result) {
      value_.copy_(ValueIn(link.message));
    } else {
      combine_(value_, ValueIn(link.message));
    }
  }

  Transport& transport_;
  at::Tensor value_;
  Combine combine_;
  int tag_;
  std::string error_;
  std::vector<Link> children_;
  Link parent_;
  std::vector<std::unique_ptr<Transfer>> sends_;
};

}  // namespace

std::unique_ptr<Transfer> StartTreeReduction(Transport& transport, const at::Tensor& value,
                                             Combine combine, int tag) {
  return std::make_unique<TreeReduction>(transport, value, std::move(combine), tag);
}

}  // namespace zerod

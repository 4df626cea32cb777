#include "engine/comm/staged_transport.h"

#include <ATen/ATen.h>

#include <utility>
#include <vector>

#include "engine/torch_compat/streams.h"

namespace zerod {
namespace {

at::Tensor HostBuffer(const at::Tensor& tensor) {
  return at::empty(tensor.sizes(), at::dtype(tensor.scalar_type()));
}

class StagedTransfer : public Transfer {
 public:
  struct Arrival {
    at::Tensor staged;
    at::Tensor destination;
  };

  StagedTransfer(std::unique_ptr<Transfer> host, std::vector<Arrival> arrivals)
      : host_(std::move(host)), arrivals_(std::move(arrivals)) {}

  void Wait() override {
    host_->Wait();
    for (const Arrival& arrival : arrivals_) arrival.destination.copy_(arrival.staged);
    arrivals_.clear();
  }

 private:
  std::unique_ptr<Transfer> host_;
  std::vector<Arrival> arrivals_;
};

class StagedTransport : public Transport {
 public:
  StagedTransport(std::unique_ptr<Transport> host, at::Device device)
      : host_(std::move(host)), device_(device) {}

  int rank() const override { return host_->rank(); }
  int size() const override { return host_->size(); }
  at::Device device() const override { return device_; }

  std::unique_ptr<Transfer> Start(std::vector<Message> sends, std::vector<Message> receives,
                                  int tag) override {
    // Wait() may be called on another stream, which knows nothing of this one's use of the buffers.
    CurrentStream(device_).synchronize();
    at::Tensor source;
    at::Tensor copy;
    for (Message& message : sends) {
      // An all-gather sends one part to every peer.
      if (!source.defined() || source.data_ptr() != message.data.data_ptr() ||
          source.nbytes() != message.data.nbytes()) {
        source = message.data;
        copy = HostBuffer(source).copy_(source);
      }
      message.data = copy;
    }
    std::vector<StagedTransfer::Arrival> arrivals;
    arrivals.reserve(receives.size());
    for (Message& message : receives) {
      arrivals.push_back({HostBuffer(message.data), message.data});
      message.data = arrivals.back().staged;
    }
    return std::make_unique<StagedTransfer>(
        host_->Start(std::move(sends), std::move(receives), tag), std::move(arrivals));
  }

 private:
  std::unique_ptr<Transport> host_;
  at::Device device_;
};

}  // namespace

std::unique_ptr<Transport> StageThroughHost(std::unique_ptr<Transport> host, at::Device device) {
  return std::make_unique<StagedTransport>(std::move(host), device);
}

}  // namespace zerod

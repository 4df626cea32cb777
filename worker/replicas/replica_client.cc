#include "worker/replicas/replica_client.h"

#include "absl/strings/str_cat.h"
#include "core/status_macros.h"
#include "storage/files.h"

namespace zerod {
namespace {

absl::Status AwaitReply(const Wire& wire) {
  ReplicaReply reply;
  ZEROD_RETURN_IF_ERROR(wire.Receive(AsWritableBytes(std::span(&reply, 1))));
  const auto is = [&reply](absl::StatusCode code) {
    return reply.code == static_cast<int64_t>(code);
  };
  using enum absl::StatusCode;
  if (is(kOk)) return absl::OkStatus();
  if (is(kPermissionDenied)) return absl::PermissionDeniedError("it holds nothing for this job");
  if (is(kNotFound)) return absl::NotFoundError("it does not have the shard");
  if (is(kResourceExhausted)) return absl::ResourceExhaustedError("it is out of memory");
  if (is(kAborted)) return absl::AbortedError("the generation has ended");
  return absl::InvalidArgumentError("it refuses the request");
}

}  // namespace

absl::Status ReplicaClient::Put(const ShardId& id, int slot, const Descriptor& memory,
                                int64_t bytes) {
  return Named(Call({ReplicaRequest::Kind::kPut, id.shard, id.generation, id.step, slot, 0, bytes},
                    memory.get(), {}));
}

absl::Status ReplicaClient::Get(const ShardId& id, int64_t offset, std::span<char> out) {
  return Named(Call(
      {ReplicaRequest::Kind::kGet, id.shard, id.generation, id.step, 0, offset, std::ssize(out)},
      -1, out));
}

absl::StatusOr<const Wire*> ReplicaClient::Connect() {
  if (wire_) return &*wire_;
  ZEROD_ASSIGN_OR_RETURN(Wire wire, Wire::Connect(address_.store, address_.host, timeout_));
  Nonce nonce{};
  ZEROD_RETURN_IF_ERROR(wire.Receive(nonce));
  const Nonce proof = Proof(key_, address_.store, nonce);
  ZEROD_RETURN_IF_ERROR(wire.Send(AsBytes(std::span(proof))));
  ZEROD_RETURN_IF_ERROR(AwaitReply(wire));
  return &wire_.emplace(std::move(wire));
}

absl::Status ReplicaClient::Call(const ReplicaRequest& request, int memory, std::span<char> out) {
  ZEROD_ASSIGN_OR_RETURN(const Wire* const wire, Connect());
  const bool shares = memory < 0 || wire->is_local();
  ZEROD_RETURN_IF_ERROR(wire->Send(AsBytes(std::span(&request, 1)), shares ? memory : -1));
  // A store that refuses the shard stops reading it, and its reply says why.
  const absl::Status sent = shares ? absl::OkStatus() : wire->SendFile(memory, 0, request.bytes);
  ZEROD_RETURN_IF_ERROR(AwaitReply(*wire));
  ZEROD_RETURN_IF_ERROR(sent);
  return wire->Receive(out);
}

absl::Status ReplicaClient::Named(const absl::Status& status) {
  if (status.ok()) return status;
  wire_.reset();
  return absl::Status(
      status.code(),
      absl::StrCat("the worker at ", address_.host, ", port ",
                   address_.store.substr(0, address_.store.find('-')), ": ", status.message()));
}

}  // namespace zerod

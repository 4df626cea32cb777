#include "server/jobs/rendezvous.h"

namespace zerod {
namespace {

v1::StoreGetResponse ResponseWith(const std::string& value) {
  v1::StoreGetResponse response;
  response.set_value(value);
  return response;
}

}  // namespace

void Rendezvous::Set(const v1::StoreSetRequest& request) {
  commits_.Add(RendezvousValue{request.rank().job_id(), request.key(), request.value()});
  Generation& generation = generations_[request.rank().job_id()];
  generation.values[request.key()] = request.value();
  while (const auto waiter = generation.waiters.extract(request.key())) {
    waiter.mapped().reply(ResponseWith(request.value()));
  }
}

void Rendezvous::Get(const v1::StoreGetRequest& request, Reply<v1::StoreGetResponse> reply) {
  Generation& generation = generations_[request.rank().job_id()];
  if (const auto found = generation.values.find(request.key()); found != generation.values.end()) {
    reply(ResponseWith(found->second));
  } else {
    generation.waiters.emplace(request.key(), Waiter{request.rank(), std::move(reply)});
  }
}

void Rendezvous::EndGeneration(const JobMachine& job) {
  const auto ended = generations_.extract(job.job().id());
  if (!ended) return;
  for (const auto& [key, waiter] : ended.mapped().waiters)
    waiter.reply(job.CheckRunning(waiter.rank));
}

}  // namespace zerod

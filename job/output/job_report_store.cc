// Apart from job_report.cc, so that a rank links no RocksDB.

#include <memory>
#include <vector>

#include "core/status_macros.h"
#include "job/output/job_report.h"
#include "storage/job_store/job_store.h"

namespace zerod {

absl::Status JobReport::CatchUp(const std::filesystem::path& store_dir) {
  constexpr size_t kAtATime = 1000;
  ZEROD_ASSIGN_OR_RETURN(const std::unique_ptr<JobStore> store,
                         JobStore::Open(store_dir, JobStore::Mode::kReadOnly));
  ZEROD_ASSIGN_OR_RETURN(const std::vector<v1::Job> jobs, store->ReadJobs());
  if (jobs.empty()) return absl::OkStatus();
  const v1::Job& job = jobs.back();
  ZEROD_RETURN_IF_ERROR(Rewrite(job.status().step_state().step(), [&](int64_t after_step) {
    return store->ReadSteps(job.id(), after_step, kAtATime);
  }));
  return Sync();
}

}  // namespace zerod

zerod_library(zerod_kernel_checks HEADERS torch
  SOURCES selftest/check.cc selftest/kernel_checks.cc selftest/layer_checks.cc
  DEPS zerod_models)

# With main(), so that a test can link the whole program to other kernels.
zerod_library(zerod_selftest HEADERS torch
  SOURCES selftest/child.cc selftest/collective_checks.cc selftest/group.cc selftest/machine.cc
    selftest/main.cc selftest/report.cc selftest/selftest.cc selftest/training_checks.cc
  DEPS zerod_kernel_checks)

zerod_program(zerod-selftest HEADERS none SOURCES ${PROJECT_BINARY_DIR}/empty.cc DEPS
  zerod_selftest)

if(ZEROD_ENGINE_ONLY)
  return()
endif()

# How a worker's processes reach the coordinator.
zerod_library(zerod_link HEADERS rpc
  SOURCES link/batcher_link.cc link/heartbeat.cc link/task_channel.cc link/worker_log.cc rank/link/coordinator_link.cc
    rank/link/job_files.cc rank/link/peer_address.cc rank/link/rank_report.cc
    rank/link/tensor_uploads.cc
  DEPS zerod_hub zerod_job_output zerod_program_query zerod_rpc zerod_s3)

zerod_library(zerod_replicas HEADERS rpc
  SOURCES replicas/replica_client.cc replicas/replica_store.cc replicas/wire.cc
  DEPS zerod_files zerod_host zerod_rpc)

zerod_library(zerod_batcher HEADERS rpc SOURCES agent/batcher.cc DEPS zerod_link)

zerod_program(zerod-worker HEADERS rpc
  SOURCES agent/agent.cc agent/main.cc agent/offer.cc agent/rank_runner.cc agent/task_pool.cc
    tasks/clean_tasks.cc tasks/file_tasks.cc tasks/prepare_task.cc tasks/run_task.cc
  DEPS zerod_batcher zerod_prepare zerod_replicas)

# The library of zerod/job.h and zerod/program.h.
zerod_library(zerod_job HEADERS torch
  SOURCES rank/job/best_weights.cc rank/job/job.cc rank/job/job_authority.cc
    rank/job/parameter_copy.cc rank/job/program.cc rank/job/replica_state.cc rank/job/replicator.cc
    rank/job/reporting_authority.cc rank/job/trace_file.cc rank/job/training_loop.cc
    rank/job/workload.cc
  DEPS zerod_engine zerod_link zerod_model_folder zerod_replicas)
add_library(zerod::job ALIAS zerod_job)

zerod_library(zerod_token_workload HEADERS torch SOURCES rank/trainer/token_workload.cc
  DEPS zerod_job zerod_token_cache)

zerod_library(zerod_trainer HEADERS torch
  SOURCES rank/trainer/lm_workload.cc rank/trainer/micro_batch.cc rank/trainer/out_of_memory.cc
  DEPS zerod_models zerod_plan zerod_token_workload)

zerod_program(zerod-rank HEADERS torch SOURCES rank/trainer/main.cc DEPS zerod_trainer)

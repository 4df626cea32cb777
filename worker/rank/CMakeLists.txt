zerod_library(zerod_coordinator_link HEADERS rpc
  SOURCES coordinator_link.cc peer_address.cc rank_report.cc tensor_uploads.cc
  DEPS zerod_heartbeat zerod_host zerod_job_report zerod_program_query zerod_proto_convert
       zerod_roots zerod_task_channel absl::str_format)

# The library of zerod/job.h and zerod/program.h.
zerod_library(zerod_job HEADERS torch
  SOURCES job.cc job_steward.cc parameter_copy.cc program.cc trace_file.cc
  DEPS zerod_coordinator_link zerod_tensorboard zerod_engine zerod_model_folder absl::time)
add_library(zerod::job ALIAS zerod_job)

zerod_library(zerod_trainer HEADERS torch
  SOURCES evaluation.cc micro_batch.cc out_of_memory.cc trainer.cc
  DEPS zerod_job zerod_models zerod_token_cache zerod_model_folder)

zerod_program(zerod-rank HEADERS torch SOURCES main.cc DEPS zerod_trainer zerod_version)

zerod_library(zerod_coordinator_link HEADERS rpc
  SOURCES link/coordinator_link.cc link/peer_address.cc link/rank_report.cc
    link/tensor_uploads.cc
  DEPS zerod_heartbeat zerod_host zerod_job_report zerod_program_query zerod_proto_convert
       zerod_roots zerod_task_channel absl::str_format)

# The library of zerod/job.h and zerod/program.h.
zerod_library(zerod_job HEADERS torch
  SOURCES job/job.cc job/job_steward.cc job/parameter_copy.cc job/program.cc job/trace_file.cc
  DEPS zerod_coordinator_link zerod_tensorboard zerod_engine zerod_model_folder absl::time)
add_library(zerod::job ALIAS zerod_job)

zerod_library(zerod_trainer HEADERS torch
  SOURCES trainer/evaluation.cc trainer/micro_batch.cc trainer/out_of_memory.cc
    trainer/trainer.cc
  DEPS zerod_job zerod_models zerod_token_cache zerod_model_folder)

zerod_program(zerod-rank HEADERS torch SOURCES trainer/main.cc DEPS zerod_trainer zerod_version)

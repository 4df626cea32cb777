# The library of zerod/job.h.
zerod_library(zerod_job
  SOURCES job.cc job_steward.cc
  DEPS zerod_coordinator_link zerod_engine zerod_model_folder absl::time)
zerod_reuse_headers(zerod_job zerod_torch_headers)
add_library(zerod::job ALIAS zerod_job)

zerod_library(zerod_trainer
  SOURCES micro_batch.cc trainer.cc
  DEPS zerod_job zerod_models zerod_data zerod_model_folder)
zerod_reuse_headers(zerod_trainer zerod_torch_headers)

zerod_program(zerod-rank SOURCES main.cc DEPS zerod_trainer)
zerod_reuse_headers(zerod-rank zerod_torch_headers)

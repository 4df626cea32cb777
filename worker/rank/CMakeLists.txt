# The library of zerod/job.h.
zerod_library(zerod_job HEADERS torch
  SOURCES job.cc job_steward.cc
  DEPS zerod_coordinator_link zerod_engine zerod_model_folder absl::time)
add_library(zerod::job ALIAS zerod_job)

zerod_library(zerod_trainer HEADERS torch
  SOURCES evaluation.cc micro_batch.cc trainer.cc
  DEPS zerod_job zerod_models zerod_token_cache zerod_model_folder)

zerod_program(zerod-rank HEADERS torch SOURCES main.cc DEPS zerod_trainer)

zerod_library(zerod_plan
  SOURCES plan/config_overrides.cc plan/gpu_cards.cc plan/memory_estimate.cc plan/memory_fit.cc
    plan/plan_report.cc plan/resolve_config.cc
  DEPS zerod_model_spec)

zerod_library(zerod_job_output HEADERS rpc
  SOURCES job_paths.cc output/event_file.cc output/event_log.cc output/job_report.cc
    output/run_id.cc output/trackers.cc
  DEPS zerod_files zerod_host zerod_records_proto absl::crc32c)

zerod_library(zerod_program_query SOURCES prepare/program_query.cc DEPS zerod_host)

find_package(yaml-cpp CONFIG REQUIRED)

# From the flags of `train` to a job and its --out: for `zerod train`, and for a worker's task.
zerod_library(zerod_prepare HEADERS rpc
  SOURCES output/job_report_store.cc prepare/borrowed_checkpoint.cc prepare/earlier_job.cc
    prepare/job_data.cc prepare/job_differences.cc prepare/job_file.cc prepare/job_gpus.cc
    prepare/job_model.cc prepare/job_weights.cc
    prepare/out_folder.cc prepare/out_needs.cc prepare/prepare_job.cc prepare/registered_job.cc
    prepare/resolve_job.cc prepare/script_job.cc prepare/stored_inputs.cc prepare/train_flags.cc
  DEPS zerod_data zerod_flags zerod_hub zerod_job_output zerod_job_store zerod_plan
    zerod_program_query zerod_rpc yaml-cpp::yaml-cpp)

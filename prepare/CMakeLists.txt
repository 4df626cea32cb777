# From the flags of `train` to a job and its --out: for `zerod train`, and for a worker's task.
zerod_library(zerod_prepare HEADERS rpc
  SOURCES borrowed_checkpoint.cc earlier_job.cc job_data.cc job_description.cc job_gpus.cc
          job_report_store.cc out_folder.cc prepare_job.cc registered_job.cc resolve_job.cc
  DEPS zerod_checkpoint zerod_data zerod_files zerod_host zerod_hub
       zerod_job_report zerod_job_store zerod_model_folder zerod_program_query zerod_proto_convert
       absl::crc32c)

zerod_library(zerod_train_flags
  SOURCES train_flags.cc
  DEPS zerod_cli11 zerod_core zerod_program_flags absl::statusor absl::strings absl::time)

zerod_library(zerod_job_report HEADERS rpc
  SOURCES job_report.cc
  DEPS zerod_core zerod_files zerod_records_proto)

zerod_library(zerod_program_query SOURCES program_query.cc DEPS zerod_process absl::str_format)

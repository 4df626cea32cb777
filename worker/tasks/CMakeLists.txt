zerod_library(zerod_tasks HEADERS rpc
  SOURCES file_tasks.cc prepare_task.cc run_task.cc
  DEPS zerod_export_checkpoint zerod_prepare zerod_process zerod_proto_convert zerod_roots
       zerod_task_channel zerod_train_flags zerod_worker_log)

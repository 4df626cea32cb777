// What each RPC does to the cluster. The protos describe them, and Coordinator runs them.

#ifndef ZEROD_SERVER_HANDLERS_H_
#define ZEROD_SERVER_HANDLERS_H_

#include "absl/status/statusor.h"
#include "server/cluster.h"
#include "server/reply.h"
#include "zerod/v1/control.pb.h"
#include "zerod/v1/worker.pb.h"

// A call that has its answer at once.
#define ZEROD_CALL(Name) \
  absl::StatusOr<v1::Name##Response> Name(Cluster& cluster, const v1::Name##Request& request)
// A call that may wait. After an error, `reply` is not called.
#define ZEROD_WAITING_CALL(Name)                                        \
  absl::Status Name(Cluster& cluster, const v1::Name##Request& request, \
                    Reply<v1::Name##Response> reply)
#define ZEROD_STREAM(Name)                                          \
  absl::StatusOr<Stream<v1::Name##Response>> Name(Cluster& cluster, \
                                                  const v1::Name##Request& request)

namespace zerod::handlers {

// ControlService, for jobs and workers: control_handlers.cc.
ZEROD_CALL(SubmitJob);
ZEROD_CALL(GetJob);
ZEROD_CALL(ListJobs);
ZEROD_CALL(SaveJob);
ZEROD_CALL(ResizeJob);
ZEROD_CALL(PauseJob);
ZEROD_CALL(ResumeJob);
ZEROD_CALL(CancelJob);
ZEROD_CALL(SetLearningRate);
ZEROD_CALL(ListCheckpoints);
ZEROD_CALL(ListWorkers);
ZEROD_STREAM(WatchJob);

// ControlService, for administrators: admin_handlers.cc.
ZEROD_CALL(DrainWorker);
ZEROD_CALL(AddUser);
ZEROD_CALL(RemoveUser);
ZEROD_CALL(ListUsers);
ZEROD_STREAM(BackUp);

// ControlService, for files and tensors: file_handlers.cc.
ZEROD_WAITING_CALL(DeleteJob);
ZEROD_WAITING_CALL(DeleteCheckpoint);
ZEROD_WAITING_CALL(ExportCheckpoint);
ZEROD_WAITING_CALL(ListFiles);
ZEROD_STREAM(ReadLog);
ZEROD_STREAM(ReadFile);
ZEROD_STREAM(GetParameter);

// WorkerService: worker_handlers.cc.
ZEROD_STREAM(RegisterWorker);
ZEROD_CALL(RetireWorker);
ZEROD_CALL(Heartbeat);
ZEROD_CALL(BatchHeartbeats);
ZEROD_CALL(ReportRankExit);
ZEROD_CALL(JoinGeneration);
ZEROD_CALL(StoreSet);
ZEROD_CALL(BeginTraining);
ZEROD_CALL(ReportEvaluation);
ZEROD_CALL(CommitCheckpoint);
ZEROD_CALL(ReportSaveFailure);
ZEROD_CALL(ListNeededCheckpoints);
ZEROD_CALL(ReadSteps);
ZEROD_CALL(FailRank);
ZEROD_CALL(FinishTask);
ZEROD_WAITING_CALL(StoreGet);
ZEROD_WAITING_CALL(ReportStep);
ZEROD_WAITING_CALL(BatchReports);
ZEROD_WAITING_CALL(ReportReplica);
ZEROD_WAITING_CALL(LeaveGeneration);
ZEROD_WAITING_CALL(FinishRank);
ZEROD_WAITING_CALL(RelayChunk);

}  // namespace zerod::handlers

#undef ZEROD_CALL
#undef ZEROD_WAITING_CALL
#undef ZEROD_STREAM

#endif  // ZEROD_SERVER_HANDLERS_H_

// A job, its steps and its events, for a person and as JSON. docs/cli.md lists the keys.

#ifndef ZEROD_CLIENT_TERMINAL_JOB_VIEW_H_
#define ZEROD_CLIENT_TERMINAL_JOB_VIEW_H_

#include <string>

#include "client/terminal/page.h"
#include "nlohmann/json_fwd.hpp"
#include "zerod/v1/records.pb.h"

namespace zerod {

Phrase StateName(v1::JobState state);
// How long ago `time` was, by this machine's clock.
std::string Age(double time);

Page JobPage(const v1::Job& job);
// A rank's memory, compute and waiting, as three cells.
Row UsageCells(const v1::RankUsage& usage);
// One sentence; none for an event that says nothing new.
Phrase DescribeEvent(const v1::JobEvent& event);

nlohmann::ordered_json JobJson(const v1::Job& job);
nlohmann::ordered_json RankJson(const v1::RankStatus& rank);
nlohmann::ordered_json StepJson(const v1::StepRecord& record);
nlohmann::ordered_json EventJson(const v1::JobEvent& event);

}  // namespace zerod

#endif  // ZEROD_CLIENT_TERMINAL_JOB_VIEW_H_

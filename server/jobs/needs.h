// Whether a worker can do a job or a task, going by what it has told. Paths are compared as text:
// the worker alone can follow links, and has the last word.

#ifndef ZEROD_SERVER_JOBS_NEEDS_H_
#define ZEROD_SERVER_JOBS_NEEDS_H_

#include <string>
#include <string_view>
#include <vector>

#include "zerod/v1/records.pb.h"
#include "zerod/v1/worker.pb.h"

namespace zerod {

struct Needs {
  // Of its spec or, until it has one, of its request.
  static Needs Of(const v1::Job& job);

  // Of a request, with the paths in its flags too.
  static Needs WithFlags(const v1::Job& job);

  // What the worker lacks, continuing a sentence that begins with its name. Empty if nothing.
  std::string Lack(const v1::WorkerInfo& worker) const;

  std::vector<std::string> reads;
  std::vector<std::string> writes;
  std::string device;
  bool built_in_models = false;
  bool scripts = false;
  std::string registered_model;
  std::string registered_data;
};

// Equal for two workers that Lack() cannot tell apart.
std::string OfferOf(v1::WorkerInfo worker);

// Normalized, and with a slash at its end: all that lies below it starts with that.
std::string FolderKey(std::string_view path);
// Whether the absolute `path` is `folder` or lies below it.
bool IsWithin(std::string_view path, std::string_view folder);

// Of a job that has been prepared.
v1::JobFolder FolderOf(const v1::Job& job);

}  // namespace zerod

#endif  // ZEROD_SERVER_JOBS_NEEDS_H_

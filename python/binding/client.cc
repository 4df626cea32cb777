// client/client.h. Requests come as JSON, and messages go back as dicts.

#include "client/client.h"

#include <google/protobuf/util/json_util.h>

#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "python/binding/binding.h"

namespace zerod::python {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

void RaiseIfError(const absl::Status& status) {
  if (status.ok()) return;
  const py::object type = py::module_::import("zerod.client").attr("CallError");
  py::set_error(type, type(absl::StatusCodeToString(status.code()), py::bytes(status.message())));
  throw py::error_already_set();
}

py::object ToPython(const Message& message);

// `index` counts only in a repeated field.
py::object ValueOf(const Message& message, const FieldDescriptor* field, int index) {
  const google::protobuf::Reflection& all = *message.GetReflection();
#define ZEROD_GET(Type)                                                \
  (field->is_repeated() ? all.GetRepeated##Type(message, field, index) \
                        : all.Get##Type(message, field))
  switch (field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_INT32:
      return py::cast(ZEROD_GET(Int32));
    case FieldDescriptor::CPPTYPE_INT64:
      return py::cast(ZEROD_GET(Int64));
    case FieldDescriptor::CPPTYPE_UINT32:
      return py::cast(ZEROD_GET(UInt32));
    case FieldDescriptor::CPPTYPE_UINT64:
      return py::cast(ZEROD_GET(UInt64));
    case FieldDescriptor::CPPTYPE_FLOAT:
      return py::cast(ZEROD_GET(Float));
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return py::cast(ZEROD_GET(Double));
    case FieldDescriptor::CPPTYPE_BOOL:
      return py::cast(ZEROD_GET(Bool));
    case FieldDescriptor::CPPTYPE_ENUM:
      return py::cast(ZEROD_GET(Enum)->name());
    case FieldDescriptor::CPPTYPE_MESSAGE:
      return ToPython(ZEROD_GET(Message));
    case FieldDescriptor::CPPTYPE_STRING:
      break;
  }
  return py::bytes(ZEROD_GET(String)).attr("decode")("utf-8", "surrogateescape");
#undef ZEROD_GET
}

// Protobuf's JSON would spell 64-bit numbers as strings.
py::object ToPython(const Message& message) {
  const google::protobuf::Reflection& all = *message.GetReflection();
  py::dict fields;
  for (int i = 0; i < message.GetDescriptor()->field_count(); ++i) {
    const FieldDescriptor* field = message.GetDescriptor()->field(i);
    const py::str name(field->name());
    if (!field->is_repeated()) {
      const bool absent = field->has_presence() && !all.HasField(message, field);
      fields[name] = absent ? py::none() : ValueOf(message, field, 0);
      continue;
    }
    py::list items;
    for (int index = 0; index < all.FieldSize(message, field); ++index) {
      const py::object item = ValueOf(message, field, index);
      items.append(field->is_map() ? py::make_tuple(item["key"], item["value"]) : item);
    }
    fields[name] = field->is_map() ? py::object(py::dict(items)) : items;
  }
  return fields;
}

py::object ToPython(int64_t number) { return py::cast(number); }

template <typename T>
py::object ToPython(const std::vector<T>& messages) {
  py::list items;
  for (const T& message : messages) items.append(ToPython(message));
  return items;
}

template <typename Function>
py::object Ask(const Function& function) {
  std::optional<py::gil_scoped_release> release(std::in_place);
  const auto answer = function();
  release.reset();
  if constexpr (std::is_same_v<decltype(answer), const absl::Status>) {
    RaiseIfError(answer);
    return py::none();
  } else {
    RaiseIfError(answer.status());
    return ToPython(*answer);
  }
}

template <typename Result, typename... Args>
auto Asking(Result (Client::*method)(Args...)) {
  return
      [method](Client& self, Args... args) { return Ask([&] { return (self.*method)(args...); }); };
}

template <typename Request>
Request FromJson(const std::string& json) {
  Request request;
  RaiseIfError(google::protobuf::util::JsonStringToMessage(json, &request));
  return request;
}

// Runs `read`, and returns all that it gave its sink.
template <typename Function>
py::bytes Collect(const Function& read) {
  std::string all;
  Ask([&] {
    return read([&all](std::string_view bytes) {
      all += bytes;
      return absl::OkStatus();
    });
  });
  return all;
}

}  // namespace

void BindClient(py::module_& module) {
  py::class_<Client, std::shared_ptr<Client>>(module, "Client")
      .def(py::init([](const std::string& address, const std::string& credentials) {
        const absl::StatusOr<Endpoint> endpoint = EndpointFromEnvironment(address, credentials);
        RaiseIfError(endpoint.status());
        absl::StatusOr<std::unique_ptr<Client>> client = Client::Connect(*endpoint);
        RaiseIfError(client.status());
        return OwnInThisProcess(*std::move(client));
      }))
      .def("submit",
           [](Client& self, const std::string& json) {
             return Asking(&Client::Submit)(self, FromJson<v1::SubmitJobRequest>(json));
           })
      .def("export_checkpoint",
           [](Client& self, const std::string& json) {
             return Asking(&Client::ExportCheckpoint)(self,
                                                      FromJson<v1::ExportCheckpointRequest>(json));
           })
      .def("watch",
           [](Client& self, const std::string& job, const py::function& take) {
             return Asking(&Client::Watch)(self, {.job_id = job},
                                           [&](const v1::WatchJobResponse& news) {
                                             const py::gil_scoped_acquire gil;
                                             take(ToPython(news));
                                             return absl::OkStatus();
                                           });
           })
      .def("read_log",
           [](Client& self, const std::string& json) {
             auto request = FromJson<v1::ReadLogRequest>(json);
             return Collect(
                 [&](const Client::ByteSink& sink) { return self.ReadLog(request, sink); });
           })
      .def("read_file",
           [](Client& self, const std::string& job, const std::string& path) {
             return Collect(
                 [&](const Client::ByteSink& sink) { return self.ReadFile(job, path, sink); });
           })
      .def("get_parameter",
           [](Client& self, const std::string& job, const std::string& name) {
             v1::TensorInfo tensor;
             const py::bytes values = Collect([&](const Client::ByteSink& sink) {
               return self.GetParameter(job, name,
                                        [&](const v1::TensorInfo& info, std::string_view bytes) {
                                          tensor = info;
                                          return sink(bytes);
                                        });
             });
             return py::make_tuple(ToPython(tensor), values);
           })
      .def("get", Asking(&Client::Get))
      .def("list_jobs",
           [](Client& self, const std::string& json, int64_t most) {
             return Asking(&Client::FindJobs)(self, FromJson<v1::ListJobsRequest>(json), most);
           })
      .def("delete", Asking(&Client::Delete))
      .def("save", Asking(&Client::Save))
      .def("resize", Asking(&Client::Resize))
      .def("pause", Asking(&Client::Pause))
      .def("resume", Asking(&Client::Resume))
      .def("cancel", Asking(&Client::Cancel))
      .def("set_learning_rate", Asking(&Client::SetLearningRate))
      .def("list_checkpoints", Asking(&Client::ListCheckpoints))
      .def("delete_checkpoint", Asking(&Client::DeleteCheckpoint))
      .def("list_workers", Asking(&Client::ListWorkers))
      .def("drain", Asking(&Client::Drain))
      .def("list_files", Asking(&Client::ListFiles))
      .def("interrupt", &Client::Interrupt);
}

}  // namespace zerod::python

#include "storage/objects/s3.h"

#include <aws/s3/model/AbortMultipartUploadRequest.h>
#include <aws/s3/model/CompleteMultipartUploadRequest.h>
#include <aws/s3/model/CreateMultipartUploadRequest.h>
#include <aws/s3/model/DeleteObjectRequest.h>
#include <aws/s3/model/GetObjectRequest.h>
#include <aws/s3/model/ListMultipartUploadsRequest.h>
#include <aws/s3/model/ListObjectsV2Request.h>
#include <aws/s3/model/PutObjectRequest.h>
#include <aws/s3/model/UploadPartRequest.h>

#include <aws/s3/model/HeadObjectRequest.h>
#include <algorithm>
#include <deque>
#include <future>
#include <map>
#include <memory>
#include <set>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "absl/base/no_destructor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "absl/synchronization/mutex.h"
#include "core/status_macros.h"
#include "storage/objects/object_store.h"
#include "storage/objects/s3_client.h"

namespace zerod {
namespace {

namespace model = Aws::S3::Model;
using Sdk = const Aws::S3::S3Client;

// One connection is much slower than a network, so a transfer goes in parts, several at once.
constexpr size_t kPartBytes = 16 << 20;
constexpr size_t kPartsAtOnce = 4;

template <typename Request>
Request For(const std::filesystem::path& url) {
  const S3Name name(url);
  return Request().WithBucket(name.bucket).WithKey(name.key);
}

template <typename Request>
Request WithBody(Request request, const std::string& bytes) {
  request.SetBody(std::make_shared<std::stringstream>(bytes));
  return request;
}

class S3Store final : public ObjectStore {
 public:
  absl::StatusOr<Handle> Open(const Path& path) override {
    ZEROD_ASSIGN_OR_RETURN(const Object object, FindObject(path));
    return Handle{path, Add({.etag = object.etag}), object.bytes};
  }

  absl::StatusOr<Handle> Create(const Path& path) override { return Handle{path, Add({})}; }

  void Close(const Handle& file) override {
    OpenObject& object = Of(file);
    object.sending.clear();
    if (!object.upload.empty()) Abort(file.path, object.upload).IgnoreError();  // Or a sweep does.
    const absl::MutexLock lock(mutex_);
    open_.erase(file.descriptor);
  }

  absl::Status Read(const Handle& file, int64_t offset, std::span<char> out) override {
    if (offset + std::ssize(out) > file.size)
      return absl::DataLossError(
          absl::StrCat(file.path.native(), " ends early, at byte ", file.size));
    const auto read_parts = [&](size_t first) {
      for (size_t at = first * kPartBytes; at < out.size(); at += kPartsAtOnce * kPartBytes) {
        ZEROD_RETURN_IF_ERROR(ReadPart(file, offset + static_cast<int64_t>(at),
                                       out.subspan(at, std::min(kPartBytes, out.size() - at))));
      }
      return absl::OkStatus();
    };
    std::vector<std::future<absl::Status>> others;
    for (size_t i = 1; i < kPartsAtOnce && i * kPartBytes < out.size(); ++i)
      others.push_back(std::async(std::launch::async, read_parts, i));
    absl::Status status = read_parts(0);
    for (std::future<absl::Status>& other : others) status.Update(other.get());
    return status;
  }

  absl::Status Write(const Handle& file, int64_t offset, std::string_view bytes) override {
    if (offset != file.size)
      return absl::InternalError(file.path.native() + " must be written in order");
    OpenObject& object = Of(file);
    while (!bytes.empty()) {
      // An object has at most 10,000 parts, so they grow.
      const size_t full = kPartBytes * (1 + object.parts.size() / 1000);
      if (object.unsent.size() >= full) ZEROD_RETURN_IF_ERROR(SendPart(file.path, object));
      const std::string_view taken = bytes.substr(0, full - object.unsent.size());
      object.unsent += taken;
      bytes.remove_prefix(taken.size());
    }
    return absl::OkStatus();
  }

  absl::Status Sync(const Handle& file) override {
    OpenObject& object = Of(file);
    const Path& path = file.path;
    if (object.upload.empty()) {
      return Try("write", path,
                 [&](Sdk& sdk) {
                   return sdk.PutObject(
                       WithBody(For<model::PutObjectRequest>(path), object.unsent));
                 })
          .status();
    }
    ZEROD_RETURN_IF_ERROR(SendPart(path, object));
    ZEROD_RETURN_IF_ERROR(AwaitParts(object, 0));
    absl::Status status =
        Try("write", path, [&](Sdk& sdk) {
          return sdk.CompleteMultipartUpload(
              For<model::CompleteMultipartUploadRequest>(path)
                  .WithUploadId(object.upload)
                  .WithMultipartUpload(model::CompletedMultipartUpload().WithParts(object.parts)));
        }).status();
    if (status.ok()) object.upload.clear();
    return status;
  }

  absl::StatusOr<Info> Examine(const Path& path) override {
    const absl::StatusOr<Object> object = FindObject(path);
    if (object.ok()) return Info{.is_file = true, .size = object->bytes};
    if (!absl::IsNotFound(object.status())) return object.status();
    ZEROD_ASSIGN_OR_RETURN(const bool is_folder, HasObjects(path));
    if (!is_folder) return object.status();
    return Info{.is_directory = true};
  }

  absl::StatusOr<std::vector<std::string>> List(const Path& dir) override {
    const std::string prefix = S3Name(dir).prefix();
    std::set<std::string> names;
    const auto add = [&](std::string_view key) {
      names.emplace(absl::StripSuffix(key.substr(prefix.size()), "/"));
    };
    ZEROD_RETURN_IF_ERROR(
        ListPages(dir, /*recursive=*/false, [&](const model::ListObjectsV2Result& page) {
          for (const model::Object& object : page.GetContents()) add(object.GetKey());
          for (const model::CommonPrefix& folder : page.GetCommonPrefixes())
            add(folder.GetPrefix());
        }));
    names.erase("");  // Some tools mark a folder with an object.
    return std::vector(names.begin(), names.end());
  }

  absl::Status Remove(const Path& path) override {
    return Try("remove", path,
               [&](Sdk& sdk) { return sdk.DeleteObject(For<model::DeleteObjectRequest>(path)); })
        .status();
  }

  absl::StatusOr<Object> FindObject(const Path& path) override {
    const S3Name name(path);
    absl::Status missing = absl::NotFoundError("there is no " + path.native());
    if (name.key.empty()) return missing;
    const auto head = Try("read", path, [&](Sdk& sdk) {
      return sdk.HeadObject(For<model::HeadObjectRequest>(path));
    });
    if (head.ok()) return Object{name.UrlOf(name.key), head->GetContentLength(), head->GetETag()};
    if (absl::IsUnavailable(head.status())) return head.status();
    // The answer to HEAD has no body, which would tell a missing key from a missing bucket.
    ZEROD_RETURN_IF_ERROR(HasObjects(path).status());
    return absl::IsNotFound(head.status()) ? missing : head.status();
  }

  absl::StatusOr<std::vector<Object>> ListObjects(const Path& dir) override {
    const S3Name name(dir);
    std::vector<Object> objects;
    ZEROD_RETURN_IF_ERROR(
        ListPages(dir, /*recursive=*/true, [&](const model::ListObjectsV2Result& page) {
          for (const model::Object& object : page.GetContents()) {
            if (!object.GetKey().ends_with('/'))
              objects.push_back({name.UrlOf(object.GetKey()), object.GetSize(), object.GetETag()});
          }
        }));
    return objects;
  }

  absl::Status AbortUploads(const Path& dir) override {
    const S3Name name(dir);
    auto request =
        model::ListMultipartUploadsRequest().WithBucket(name.bucket).WithPrefix(name.prefix());
    while (true) {
      ZEROD_ASSIGN_OR_RETURN(const auto page, Try("list the uploads to", dir, [&](Sdk& sdk) {
                               return sdk.ListMultipartUploads(request);
                             }));
      for (const model::MultipartUpload& upload : page.GetUploads())
        ZEROD_RETURN_IF_ERROR(Abort(name.UrlOf(upload.GetKey()), upload.GetUploadId()));
      if (!page.GetIsTruncated()) return absl::OkStatus();
      request.WithKeyMarker(page.GetNextKeyMarker())
          .WithUploadIdMarker(page.GetNextUploadIdMarker());
    }
  }

 private:
  struct OpenObject {
    std::string etag;  // Of one that is read.
    std::string unsent;
    std::string upload;  // Its id, while it has parts and is not complete.
    std::vector<model::CompletedPart> parts;
    std::deque<std::future<absl::StatusOr<model::CompletedPart>>> sending;
  };

  template <typename Call>
  auto Try(std::string_view action, const Path& path, const Call& call)
      -> absl::StatusOr<std::decay_t<decltype(call(std::declval<Sdk&>()).GetResult())>> {
    return client_.Try(action, path, patience(), call);
  }

  int Add(OpenObject object) {
    const absl::MutexLock lock(mutex_);
    return open_.emplace(++last_number_, std::move(object)).first->first;
  }

  OpenObject& Of(const Handle& file) {
    const absl::MutexLock lock(mutex_);
    return open_.at(file.descriptor);
  }

  absl::Status ReadPart(const Handle& file, int64_t offset, std::span<char> out) {
    const auto request =
        For<model::GetObjectRequest>(file.path)
            .WithIfMatch(Of(file).etag)
            .WithRange(absl::StrCat("bytes=", offset, "-", offset + std::ssize(out) - 1));
    ZEROD_ASSIGN_OR_RETURN(
        const auto got, Try("read", file.path, [&](Sdk& sdk) { return sdk.GetObject(request); }));
    if (got.GetContentLength() == std::ssize(out) &&
        got.GetBody().read(out.data(), std::ssize(out)))
      return absl::OkStatus();
    return absl::InternalError("the store did not send the range that was asked of " +
                               file.path.native());
  }

  absl::Status SendPart(const Path& path, OpenObject& object) {
    if (object.upload.empty()) {
      ZEROD_ASSIGN_OR_RETURN(
          const auto created, Try("write", path, [&](Sdk& sdk) {
            return sdk.CreateMultipartUpload(For<model::CreateMultipartUploadRequest>(path));
          }));
      object.upload = created.GetUploadId();
    }
    ZEROD_RETURN_IF_ERROR(AwaitParts(object, kPartsAtOnce - 1));
    const auto number = static_cast<int>(object.parts.size() + object.sending.size() + 1);
    const auto request =
        For<model::UploadPartRequest>(path).WithUploadId(object.upload).WithPartNumber(number);
    object.sending.push_back(std::async(
        std::launch::async,
        [=, this,
         bytes = std::exchange(object.unsent, "")]() -> absl::StatusOr<model::CompletedPart> {
          ZEROD_ASSIGN_OR_RETURN(const auto sent, Try("write", path, [&](Sdk& sdk) {
                                   return sdk.UploadPart(WithBody(request, bytes));
                                 }));
          return model::CompletedPart().WithPartNumber(number).WithETag(sent.GetETag());
        }));
    return absl::OkStatus();
  }

  static absl::Status AwaitParts(OpenObject& object, size_t most_left) {
    while (object.sending.size() > most_left) {
      absl::StatusOr<model::CompletedPart> part = object.sending.front().get();
      object.sending.pop_front();
      ZEROD_ASSIGN_OR_RETURN(object.parts.emplace_back(), std::move(part));
    }
    return absl::OkStatus();
  }

  absl::Status Abort(const Path& path, const std::string& upload) {
    const absl::Status status =
        Try("abort the upload of", path, [&](Sdk& sdk) {
          return sdk.AbortMultipartUpload(
              For<model::AbortMultipartUploadRequest>(path).WithUploadId(upload));
        }).status();
    return absl::IsNotFound(status) ? absl::OkStatus() : status;
  }

  absl::StatusOr<bool> HasObjects(const Path& dir) {
    const S3Name name(dir);
    const auto request = model::ListObjectsV2Request()
                             .WithBucket(name.bucket)
                             .WithPrefix(name.prefix())
                             .WithMaxKeys(1);
    ZEROD_ASSIGN_OR_RETURN(const auto page,
                           Try("read", dir, [&](Sdk& sdk) { return sdk.ListObjectsV2(request); }));
    return !page.GetContents().empty();
  }

  absl::Status ListPages(const Path& dir, bool recursive,
                         absl::FunctionRef<void(const model::ListObjectsV2Result&)> take) {
    const S3Name name(dir);
    auto request = model::ListObjectsV2Request().WithBucket(name.bucket).WithPrefix(name.prefix());
    if (!recursive) request.SetDelimiter("/");
    while (true) {
      ZEROD_ASSIGN_OR_RETURN(
          const auto page, Try("list", dir, [&](Sdk& sdk) { return sdk.ListObjectsV2(request); }));
      take(page);
      if (!page.GetIsTruncated()) return absl::OkStatus();
      request.SetContinuationToken(page.GetNextContinuationToken());
    }
  }

  S3Client client_;
  absl::Mutex mutex_;
  std::map<int, OpenObject> open_ ABSL_GUARDED_BY(mutex_);
  int last_number_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace

void UseS3() {
  ObjectStore::Use([]() -> ObjectStore& {
    static absl::NoDestructor<S3Store> store;
    return *store;
  });
}

}  // namespace zerod

#include "models/hf/hub.h"

#include <gmock/gmock.h>
#include <openssl/sha.h>

#include <algorithm>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <optional>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_split.h"
#include "absl/synchronization/mutex.h"
#include "models/hf/model_folder.h"
#include "storage/files.h"
#include "tests/models/hf/http_server.h"
#include "tests/support/fails_with.h"
#include "tests/support/model_fixture.h"
#include "tests/support/temp_dir.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

std::string Response(int code, std::string_view headers, std::string_view body = "") {
  return absl::StrCat("HTTP/1.1 ", code, " -\r\nConnection: close\r\nContent-Length: ", body.size(),
                      "\r\n", headers, "\r\n", body);
}

std::string Digest(decltype(SHA256) hash, size_t bytes, std::string_view content) {
  std::string digest(bytes, '\0');
  hash(reinterpret_cast<const unsigned char*>(content.data()), content.size(),
       reinterpret_cast<unsigned char*>(digest.data()));
  return absl::BytesToHexString(digest);
}

// Serves a folder as org/tiny. Like the real hub, it redirects to another server for the weights.
class HubTest : public testing::Test {
 protected:
  // May change the right response to a request.
  using Fault = std::function<void(const std::string& request, std::string& response)>;

  HubTest() {
    for (const char* name :
         {"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "HF_HUB_CACHE",
          "HUGGINGFACE_HUB_CACHE", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "http_proxy",
          "HTTP_PROXY", "all_proxy", "ALL_PROXY", "no_proxy", "NO_PROXY", "HF_HUB_ETAG_TIMEOUT",
          "HF_HUB_DOWNLOAD_TIMEOUT", "HF_HUB_DISABLE_IMPLICIT_TOKEN"}) {
      unsetenv(name);
    }
    setenv("HF_ENDPOINT", (hub_.url() + "/").c_str(), 1);
    setenv("HF_HOME", (dir_ / "home").c_str(), 1);
    ModelFixture model = ModelFixture::Gpt2();
    model.files = 2;
    model.Write(dir_ / "repo");
    dir_.Write("repo/pytorch_model.bin", "not needed");
  }

  std::string Answer(const std::string& request, bool is_store) {
    const std::vector<std::string> words = absl::StrSplit(request, ' ');
    if (absl::StrContains(words[1], "/api/models/org/tiny/tree/")) return Listing(words[1]);
    const size_t templates = words[1].find("additional_chat_templates/");
    const std::string name = templates != std::string::npos
                                 ? words[1].substr(templates)
                                 : fs::path(words[1]).filename().native();
    const absl::StatusOr<std::string> content = ReadFile(dir_ / "repo" / name);
    const std::string commit = absl::StrCat("X-Repo-Commit: ", std::string(40, 'c'), "\r\n");
    if (is_store) {
      const size_t range = request.find("bytes=");
      if (range == std::string::npos) return Response(200, "", *content);
      return Response(206, "", content->substr(std::stoi(request.substr(range + 6))));
    }
    if (!absl::StrContains(words[1], "/org/tiny/resolve/")) return Response(401, "");
    if (absl::StrContains(words[1], "/resolve/gone/")) {
      return Response(404, "X-Error-Code: RevisionNotFound\r\n");
    }
    if (!content.ok()) return Response(404, commit + "X-Error-Code: EntryNotFound\r\n");
    if (name.ends_with(".safetensors")) {
      return Response(302, absl::StrCat(commit, "Location: ", store_.url(), "/store/", name,
                                        "\r\nX-Linked-Etag: \"", Digest(SHA256, 32, *content),
                                        "\"\r\nX-Linked-Size: ", content->size(), "\r\n"));
    }
    const std::string git_object = absl::StrCat("blob ", content->size()) + '\0' + *content;
    std::string response = Response(
        200, absl::StrCat(commit, "ETag: W/\"", Digest(SHA1, 20, git_object), "\"\r\n"), *content);
    if (words[0] == "HEAD") response.resize(response.size() - content->size());
    return response;
  }

  std::string Listing(const std::string& url) const {
    const fs::path folder = url.ends_with("_templates") ? fs::path(url).filename() : "";
    const auto names = FileSystem::Real().List(dir_ / "repo" / folder);
    if (!names.ok()) return Response(404, "X-Error-Code: EntryNotFound\r\n");
    nlohmann::json entries = nlohmann::json::array();
    for (const std::string& name : *names) entries.push_back({{"path", (folder / name).native()}});
    return Response(200, "", entries.dump());
  }

  std::string Handle(bool is_store, const std::string& request) {
    const absl::MutexLock lock(mutex_);
    requests_.push_back(request);
    std::string response = Answer(request, is_store);
    if (fault_) fault_(request, response);
    return response;
  }

  // Also forgets the requests so far.
  void SetFault(Fault fault) {
    const absl::MutexLock lock(mutex_);
    fault_ = std::move(fault);
    requests_.clear();
  }

  int64_t Requests(std::string_view with, std::string_view and_with = "") {
    const absl::MutexLock lock(mutex_);
    return std::ranges::count_if(requests_, [&](const std::string& request) {
      return absl::StrContains(request, with) && absl::StrContains(request, and_with);
    });
  }

  // It notes each wait, and does not sleep.
  absl::StatusOr<fs::path> Locate(std::string_view id = "org/tiny",
                                  std::optional<std::string> revision = {}) {
    const auto wait = [this](std::string_view, absl::Duration length) {
      waits_.push_back(absl::ToInt64Seconds(length));
      return true;
    };
    return LocateModel(id, /*with_weights=*/true, nullptr, {std::move(revision), wait});
  }

  void ExpectWholeModel() {
    ASSERT_EQ(Locate().value_or(""), snapshot_) << Locate().status();
    for (const fs::path& file : fs::recursive_directory_iterator(dir_ / "repo")) {
      if (file.extension() == ".bin" || IsDirectory(file)) continue;
      EXPECT_TRUE(ReadFile(snapshot_ / file.lexically_relative(dir_ / "repo")) == ReadFile(file))
          << file;
    }
  }

  TempDir dir_;
  fs::path cached_ = dir_ / "home/hub/models--org--tiny";
  fs::path snapshot_ = cached_ / "snapshots" / std::string(40, 'c');
  std::vector<int64_t> waits_;  // In seconds.
  absl::Mutex mutex_;
  std::vector<std::string> requests_ ABSL_GUARDED_BY(mutex_);
  Fault fault_ ABSL_GUARDED_BY(mutex_);
  FakeHttpServer store_{std::bind_front(&HubTest::Handle, this, true)};
  FakeHttpServer hub_{std::bind_front(&HubTest::Handle, this, false)};
};

TEST_F(HubTest, DownloadsOnlyWhatIsNeededAndOnlyOnce) {
  EXPECT_EQ(LocateModel("org/tiny", /*with_weights=*/false, nullptr).value(), snapshot_);
  EXPECT_EQ(Requests("safetensors"), 0);
  ExpectWholeModel();
  EXPECT_EQ(Requests("pytorch_model.bin"), 0);
  EXPECT_EQ(ReadFile(cached_ / "refs/main").value(), std::string(40, 'c'));
  EXPECT_EQ(fs::read_symlink(snapshot_ / "config.json").parent_path(), "../../blobs");
  SetFault(nullptr);
  ExpectWholeModel();
  EXPECT_EQ(Requests(""), 1);
}

TEST_F(HubTest, TheTokenGoesToTheHubAlone) {
  dir_.Write("home/token", "from_file\n");
  ExpectWholeModel();
  EXPECT_EQ(Requests("Bearer from_file\r\n"), Requests("/org/tiny/"));
  EXPECT_EQ(Requests("/store/"), 2);
  EXPECT_EQ(Requests("/store/", "from_file"), 0);
  setenv("HF_TOKEN", "from_variable", 1);
  ExpectWholeModel();
  EXPECT_EQ(Requests("Bearer from_variable"), 1);
  setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "yes", 1);
  SetFault(nullptr);
  EXPECT_TRUE(FailsWith(Locate("org/private").status(), "unset HF_HUB_DISABLE_IMPLICIT_TOKEN"));
  EXPECT_EQ(Requests("Bearer"), 0);
}

TEST_F(HubTest, FollowsARenamedModelThroughAProxy) {
  setenv("HTTP_PROXY", hub_.url().c_str(), 1);
  SetFault([](const std::string& request, std::string& response) {
    const size_t old_name = request.find("/tiny/resolve/");
    if (old_name == std::string::npos || absl::StrContains(request, "/org/")) return;
    const std::string path = request.substr(old_name, request.find(' ', old_name) - old_name);
    response = Response(307, absl::StrCat("Location: /org", path, "\r\n"));
  });
  EXPECT_EQ(ReadModelSpec(LocateModel("tiny", false, nullptr).value()).status(), absl::OkStatus());
  EXPECT_EQ(Requests(" http://127.0.0.1"), Requests(""));
}

TEST_F(HubTest, ResumesABrokenTransfer) {
  SetFault([](const std::string& request, std::string& response) {
    if (request.starts_with("GET /store/")) response = response.substr(0, 10'000);
  });
  ExpectWholeModel();
  EXPECT_GT(Requests("Range: bytes="), 6);
}

TEST_F(HubTest, StartsAgainIfTheServerIgnoresTheRange) {
  SetFault([this](const std::string& request, std::string& response) {
    if (!request.starts_with("GET /store/")) return;
    response = absl::StrContains(request, "Range:")
                   ? Answer(request.substr(0, request.find('\r')), /*is_store=*/true)
                   : response.substr(0, 10'000);
  });
  ExpectWholeModel();
  EXPECT_EQ(Requests("/store/", "Range: bytes="), 2);
}

TEST_F(HubTest, TwoDownloadsOfOneModelShareTheCache) {
  bool overtaken = false;
  const auto overtake = [&](std::string_view file, int64_t done, int64_t total) {
    if (file.ends_with(".safetensors") && done > 0 && done == total &&
        !std::exchange(overtaken, true)) {
      ExpectWholeModel();
    }
    return true;
  };
  EXPECT_EQ(LocateModel("org/tiny", true, overtake).status(), absl::OkStatus());
  EXPECT_TRUE(overtaken);
  ExpectWholeModel();
}

TEST_F(HubTest, KeepsNoFileWithAWrongChecksum) {
  for (const std::string name : {"config.json", "model-00001-of-00002.safetensors"}) {
    SetFault([=](const std::string& request, std::string& response) {
      if (request.starts_with("GET") && absl::StrContains(request, name) &&
          response.starts_with("HTTP/1.1 200")) {
        response.back() ^= 1;
      }
    });
    EXPECT_TRUE(FailsWith(Locate().status(), name, absl::StatusCode::kDataLoss));
  }
  SetFault(nullptr);
  ExpectWholeModel();
}

TEST_F(HubTest, ASilentServerIsAnErrorAndNoHang) {
  setenv("HF_HUB_DOWNLOAD_TIMEOUT", "1", 1);
  SetFault([](const std::string& request, std::string& response) {
    if (request.starts_with("GET")) response.clear();
  });
  const HubOptions give_up{.wait = [](auto&&...) { return false; }};
  EXPECT_TRUE(FailsWith(LocateModel("org/tiny", true, nullptr, give_up).status(),
                        "cannot get config.json", absl::StatusCode::kUnavailable));
}

TEST_F(HubTest, ProgressCanCancel) {
  const auto until_weights = [](std::string_view file, int64_t done, int64_t total) {
    return !file.ends_with(".safetensors") || done == 0 || total < done;
  };
  EXPECT_TRUE(absl::IsCancelled(LocateModel("org/tiny", true, until_weights).status()));
  for (const fs::path& blob : fs::directory_iterator(cached_ / "blobs")) {
    EXPECT_EQ(blob.filename().string().size(), 40) << blob;
  }
}

TEST_F(HubTest, UsesAWholeCachedModelWhenOfflineOrCutOff) {
  ASSERT_EQ(LocateModel("org/tiny", /*with_weights=*/false, nullptr).status(), absl::OkStatus());
  setenv("HF_HUB_OFFLINE", "1", 1);
  EXPECT_TRUE(FailsWith(Locate().status(), "unset HF_HUB_OFFLINE"));
  unsetenv("HF_HUB_OFFLINE");
  ExpectWholeModel();
  for (const int code : {503, 403}) {
    SetFault([=](const std::string&, std::string& response) { response = Response(code, ""); });
    ExpectWholeModel();
  }
  EXPECT_THAT(waits_, testing::IsEmpty());
  SetFault(nullptr);
  setenv("HF_HUB_OFFLINE", "true", 1);
  setenv("HF_HUB_CACHE", (dir_ / "home/hub").c_str(), 1);
  setenv("HF_HOME", (dir_ / "elsewhere").c_str(), 1);
  ExpectWholeModel();
  EXPECT_EQ(Requests(""), 0);
}

TEST_F(HubTest, AWrongNameGetsAdvice) {
  EXPECT_EQ(Locate((dir_ / "repo/").string()).value(), dir_ / "repo");
  EXPECT_TRUE(FailsWith(Locate((dir_ / "repo/config.json").string()).status(), "is a file"));
  for (const char* path : {"./typo", "/no/such", "a/b/c", "../x", ""}) {
    EXPECT_TRUE(FailsWith(Locate(path).status(), "there is no folder"));
  }
  EXPECT_EQ(Requests(""), 0);
  EXPECT_TRUE(FailsWith(Locate("org/typo").status(), "neither a folder nor a model on the hub"));
  EXPECT_FALSE(fs::exists(dir_ / "home"));
  SetFault([](const std::string&, std::string& response) {
    response = Response(403, "X-Error-Code: GatedRepo\r\n");
  });
  EXPECT_TRUE(FailsWith(Locate().status(), "org/tiny is gated"));
}

TEST_F(HubTest, RefusesAModelWithNoSafetensors) {
  fs::remove(dir_ / "repo/model.safetensors.index.json");
  EXPECT_TRUE(FailsWith(Locate().status(), "has no safetensors weights"));
}

TEST_F(HubTest, DoesNotTakeAPathForACommit) {
  SetFault([](const std::string&, std::string& response) {
    response = Response(200, "X-Repo-Commit: ../up\r\nETag: 1\r\n");
  });
  EXPECT_TRUE(FailsWith(Locate().status(), "does not answer like a model hub",
                        absl::StatusCode::kUnavailable));
}

TEST_F(HubTest, RemembersOnlyAnAbsenceThatTheHubVouchesFor) {
  const std::string commit = absl::StrCat("X-Repo-Commit: ", std::string(40, 'c'), "\r\n");
  for (const std::string& headers : {commit, std::string("X-Error-Code: EntryNotFound\r\n")}) {
    SetFault([=](const std::string& request, std::string& response) {
      if (absl::StrContains(request, "/tokenizer.json")) response = Response(404, headers);
    });
    EXPECT_EQ(Locate().status(), absl::OkStatus());
    EXPECT_FALSE(fs::exists(cached_ / ".no_exist" / snapshot_.filename() / "tokenizer.json"));
  }
  EXPECT_TRUE(IsFile(cached_ / ".no_exist" / snapshot_.filename() / "merges.txt"));
  SetFault(nullptr);
  ExpectWholeModel();
}

TEST_F(HubTest, WaitsForAsLongAsTheServerAsks) {
  SetFault([count = 0](const std::string&, std::string& response) mutable {
    const std::string refusals[] = {
        Response(429, "RateLimit: \"resolvers\"; r=0; t=55\r\nRetry-After: 3\r\n"),
        Response(429, "RateLimit: \"resolvers\";r=7;t=55\r\nRetry-After: 20\r\n"),
        Response(503, "Retry-After: 30\r\n"), Response(429, "")};
    if (count < std::ssize(refusals)) response = refusals[count++];
  });
  ExpectWholeModel();
  EXPECT_THAT(waits_, testing::ElementsAre(56, 21, 31, 8));
  SetFault([](const std::string&, std::string& response) {
    response = Response(429, "Retry-After: 3599\r\n");
  });
  EXPECT_TRUE(
      FailsWith(Locate("org/other").status(), "wait of 1h", absl::StatusCode::kUnavailable));
}

TEST_F(HubTest, KeepsThePartThatCameBeforeAnOutage) {
  SetFault([](const std::string& request, std::string& response) {
    if (!request.starts_with("GET /store/")) return;
    response =
        absl::StrContains(request, "Range:") ? Response(502, "") : response.substr(0, 10'000);
  });
  EXPECT_TRUE(absl::IsUnavailable(Locate().status()));
  EXPECT_THAT(waits_, testing::ElementsAre(1, 2, 4, 8, 8));
  SetFault(nullptr);
  ExpectWholeModel();
  EXPECT_EQ(Requests("/store/model-00001"), 1);
  EXPECT_EQ(Requests("/store/model-00001", "Range: bytes=99"), 1);
}

TEST_F(HubTest, DownloadsTheNamedChatTemplates) {
  dir_.Write("repo/additional_chat_templates/tool_use.jinja", "tools");
  SetFault([](const std::string& request, std::string& response) {
    if (absl::StrContains(request, "/api/")) response = Response(403, "");  // A mirror.
  });
  ExpectWholeModel();
  fs::remove_all(cached_);
  dir_.Write("repo/additional_chat_templates/rag.jinja", "documents");
  SetFault(nullptr);
  ExpectWholeModel();
}

TEST_F(HubTest, ARevisionIsABranchATagOrACommit) {
  EXPECT_EQ(Locate("org/tiny", "refs/pr/7").value(), snapshot_);
  EXPECT_EQ(Requests("/resolve/refs%2Fpr%2F7/config.json"), 2);
  EXPECT_EQ(ReadFile(cached_ / "refs/refs/pr/7").value(), snapshot_.filename());
  EXPECT_FALSE(fs::exists(cached_ / "refs/main"));
  SetFault(nullptr);
  EXPECT_EQ(Locate("org/tiny", snapshot_.filename()).value(), snapshot_);
  EXPECT_TRUE(FailsWith(Locate("org/tiny", "../up").status(), "cannot name a branch"));
  EXPECT_EQ(Requests(""), 0);
  EXPECT_TRUE(FailsWith(Locate("org/tiny", "gone").status(), "no branch, tag or commit 'gone'"));
}

TEST_F(HubTest, ExpandsVariablesInItsPaths) {
  setenv("SCRATCH", dir_.path().c_str(), 1);
  setenv("LEAF", "home", 1);
  setenv("HF_HOME", "$SCRATCH/${LEAF}", 1);
  ExpectWholeModel();
  unsetenv("LEAF");
  EXPECT_TRUE(Locate().value().native().starts_with((dir_ / "${LEAF}/hub").native()));
}

TEST_F(HubTest, SaysWhatARepositoryIsIfItIsNoModel) {
  fs::remove(dir_ / "repo/config.json");
  EXPECT_TRUE(FailsWith(Locate().status(), "is on the hub, but"));
  dir_.Write("repo/tiny-Q4_K_M.gguf", "");
  EXPECT_TRUE(FailsWith(Locate().status(), "as GGUF"));
}

TEST_F(HubTest, AnAdapterComesWithItsWeightsAndIsFoundAgainOffline) {
  fs::remove(dir_ / "repo/config.json");
  dir_.Write("repo/adapter_config.json", "{}");
  dir_.Write("repo/adapter_model.safetensors", "factors");
  const auto locate = [] { return LocateModel("org/tiny", /*with_weights=*/false, nullptr); };
  EXPECT_EQ(ReadFile(locate().value() / "adapter_model.safetensors").value(), "factors");
  SetFault([](const std::string&, std::string& response) { response = Response(403, ""); });
  EXPECT_EQ(locate().value_or(""), snapshot_);
}

}  // namespace
}  // namespace zerod

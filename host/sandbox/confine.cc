#include "host/sandbox/confine.h"

#include <fcntl.h>
#include <link.h>
#include <linux/landlock.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <set>
#include <string>
#include <string_view>

#include "absl/strings/str_split.h"
#include "core/status_macros.h"
#include "host/environment.h"
#include "host/python.h"
#include "storage/descriptor.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

// Newer than some kernel headers.
constexpr uint64_t kRefer = uint64_t{1} << 13;     // Version 2: renaming between folders.
constexpr uint64_t kTruncate = uint64_t{1} << 14;  // Version 3.

constexpr uint64_t kRead =
    LANDLOCK_ACCESS_FS_EXECUTE | LANDLOCK_ACCESS_FS_READ_FILE | LANDLOCK_ACCESS_FS_READ_DIR;
constexpr uint64_t kOfFiles = LANDLOCK_ACCESS_FS_EXECUTE | LANDLOCK_ACCESS_FS_READ_FILE |
                              LANDLOCK_ACCESS_FS_WRITE_FILE | kTruncate;

// Not all of /etc or of /proc, where secrets lie: /proc/self/environ has the worker's token.
constexpr const char* kSystemPaths[] = {"/bin",
                                        "/lib",
                                        "/lib64",
                                        "/usr/bin",
                                        "/usr/lib",
                                        "/usr/lib64",
                                        "/usr/share",
                                        "/sys",
                                        "/dev/random",
                                        "/dev/urandom",
                                        "/dev/zero",
                                        "/etc/ld.so.cache",
                                        "/etc/localtime",
                                        "/etc/gai.conf",
                                        "/etc/host.conf",
                                        "/etc/hosts",
                                        "/etc/nsswitch.conf",
                                        "/etc/resolv.conf",
                                        "/etc/pki/ca-trust",
                                        "/etc/pki/tls/certs",
                                        "/etc/ssl/cert.pem",
                                        "/etc/ssl/certs",
                                        "/etc/ssl/openssl.cnf",
                                        "/proc/cpuinfo",
                                        "/proc/meminfo",
                                        "/proc/sys",
                                        "/proc/self/cgroup",
                                        "/proc/self/maps",
                                        "/proc/self/statm",
                                        "/proc/self/status"};

// The driver's libraries where containers mount them, and the settings of NCCL and its networks.
constexpr const char* kGpuPaths[] = {
    "/etc/libibverbs.d", "/etc/nccl.conf", "/etc/nvidia",           "/opt/amazon",
    "/opt/hpcx",         "/proc/devices",  "/proc/driver",          "/proc/filesystems",
    "/proc/modules",     "/proc/stat",     "/proc/self/cmdline",    "/proc/self/mountinfo",
    "/proc/self/mounts", "/proc/self/net", "/run/nvidia-topologyd", "/run/opengl-driver",
    "/usr/local/cuda",   "/usr/local/lib", "/usr/local/nvidia"};
// Each is a file, or folders set apart by colons.
constexpr const char* kGpuPathVariables[] = {"LD_LIBRARY_PATH", "NCCL_CONF_FILE", "NCCL_GRAPH_FILE",
                                             "NCCL_TOPO_FILE"};

// Where the AWS SDK finds its credentials and certificates, besides ~/.aws.
constexpr const char* kAwsPathVariables[] = {"AWS_CA_BUNDLE",
                                             "AWS_CONFIG_FILE",
                                             "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
                                             "AWS_SHARED_CREDENTIALS_FILE",
                                             "AWS_WEB_IDENTITY_TOKEN_FILE",
                                             "CURL_CA_BUNDLE",
                                             "REQUESTS_CA_BUNDLE",
                                             "SSL_CERT_FILE"};

int64_t LandlockVersion() {
  return syscall(SYS_landlock_create_ruleset, nullptr, 0, LANDLOCK_CREATE_RULESET_VERSION);
}

// Libraries load others from beside themselves later on, as MKL does its kernels, and those may
// be links into the folder where the first really lies. An environment's libcurl has its
// certificates in ../ssl.
std::set<fs::path> LibraryFolders() {
  std::set<fs::path> folders;
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t, void* out) {
        const fs::path path = library->dlpi_name;
        auto& found = *static_cast<std::set<fs::path>*>(out);
        if (!path.has_parent_path()) return 0;
        std::error_code gone;
        found.insert({path.parent_path(), fs::canonical(path, gone).parent_path()});
        if (path.filename().native().starts_with("libcurl.")) {
          found.insert(path.parent_path().parent_path() / "ssl" / "cacert.pem");
        }
        return 0;
      },
      &folders);
  return folders;
}

// A path that is missing needs no rule.
absl::Status Allow(const Descriptor& ruleset, const fs::path& path, uint64_t access) {
  // A rule is on an inode, and /proc makes a new one for a file that nobody has kept open. That
  // must hold after an exec too.
  const bool keep = path.native().starts_with("/proc/");
  Descriptor opened(open(path.c_str(), O_PATH | (keep ? 0 : O_CLOEXEC)));
  if (!opened.valid()) return absl::OkStatus();
  const int file = keep ? opened.Release() : opened.get();
  struct stat info{};
  const bool is_folder = fstat(file, &info) == 0 && S_ISDIR(info.st_mode);
  const landlock_path_beneath_attr rule{.allowed_access = is_folder ? access : access & kOfFiles,
                                        .parent_fd = file};
  if (syscall(SYS_landlock_add_rule, ruleset.get(), LANDLOCK_RULE_PATH_BENEATH, &rule, 0) == 0) {
    return absl::OkStatus();
  }
  return absl::ErrnoToStatus(errno, "Landlock cannot allow " + path.native());
}

uint64_t WriteAccess() {
  return LANDLOCK_ACCESS_FS_WRITE_FILE | (LandlockVersion() >= 3 ? kTruncate : 0);
}

absl::Status AllowSharedMemory(const Descriptor& ruleset) {
  return Allow(ruleset, "/dev/shm",
               WriteAccess() | LANDLOCK_ACCESS_FS_READ_FILE | LANDLOCK_ACCESS_FS_READ_DIR |
                   LANDLOCK_ACCESS_FS_MAKE_REG | LANDLOCK_ACCESS_FS_REMOVE_FILE);
}

absl::Status AllowGpus(const Descriptor& ruleset) {
  std::set<fs::path> readable(std::begin(kGpuPaths), std::end(kGpuPaths));
  for (const char* name : kGpuPathVariables) {
    const std::string value = Variable(name);
    for (const std::string_view path : absl::StrSplit(value, ':')) {
      if (path.starts_with('/')) readable.emplace(path);
    }
  }
  if (const auto home = FindVariable("HOME")) readable.insert(fs::path(*home) / ".nccl.conf");
  for (const fs::path& path : readable) ZEROD_RETURN_IF_ERROR(Allow(ruleset, path, kRead));

  const uint64_t write = WriteAccess();
  const uint64_t use = write | LANDLOCK_ACCESS_FS_READ_FILE | LANDLOCK_ACCESS_FS_READ_DIR;
  std::error_code unlisted;
  for (const fs::directory_entry& entry : fs::directory_iterator("/dev", unlisted)) {
    const std::string name = entry.path().filename();
    if (name.starts_with("nvidia") || name == "dxg" || name == "gdrdrv" || name == "infiniband") {
      ZEROD_RETURN_IF_ERROR(Allow(ruleset, entry.path(), use));
    }
  }
  // The driver does not start unless it can name its threads. Reading there would show `environ`.
  ZEROD_RETURN_IF_ERROR(Allow(ruleset, "/proc/self/task", write | LANDLOCK_ACCESS_FS_READ_DIR));
  return Allow(ruleset, "/proc/self/fd", LANDLOCK_ACCESS_FS_READ_DIR);
}

}  // namespace

// Version 1 would forbid the renames by which a checkpoint or a token cache is published.
bool KernelCanConfine() { return LandlockVersion() >= 2; }

absl::Status Confine(const Roots& roots, const std::vector<fs::path>& also_readable,
                     Devices devices) {
  if (!roots.limited() || !KernelCanConfine() || FindVariable(kConfinedVariable)) {
    return absl::OkStatus();
  }
  const uint64_t all = (kRefer - 1) | kRefer | (LandlockVersion() >= 3 ? kTruncate : 0);
  const landlock_ruleset_attr handled{.handled_access_fs = all};
  const Descriptor ruleset(
      static_cast<int>(syscall(SYS_landlock_create_ruleset, &handled, sizeof handled, 0)));
  if (!ruleset.valid()) return absl::ErrnoToStatus(errno, "Landlock cannot make a ruleset");

  std::set<fs::path> readable = LibraryFolders();
  readable.insert(std::begin(kSystemPaths), std::end(kSystemPaths));
  readable.insert(roots.read_only().begin(), roots.read_only().end());
  readable.insert(also_readable.begin(), also_readable.end());
  if (roots.has_urls()) {
    readable.insert(fs::path(Variable("HOME")) / ".aws");
    for (const char* name : kAwsPathVariables) {
      // Kubernetes renews a token by putting another file in its folder.
      const fs::path file = Variable(name);
      readable.insert(std::string_view(name).ends_with("TOKEN_FILE") ? file.parent_path() : file);
    }
  }
  const std::string python = Variable(kPythonPathsVariable);
  for (const std::string_view path : absl::StrSplit(python, ':')) {
    if (path.starts_with('/')) readable.emplace(path);
  }
  for (const fs::path& path : readable) ZEROD_RETURN_IF_ERROR(Allow(ruleset, path, kRead));
  for (const fs::path& root : roots.writable()) ZEROD_RETURN_IF_ERROR(Allow(ruleset, root, all));
  ZEROD_RETURN_IF_ERROR(Allow(ruleset, "/dev/null", all));
  if (devices != Devices::kNone) ZEROD_RETURN_IF_ERROR(AllowSharedMemory(ruleset));
  if (devices == Devices::kGpus) ZEROD_RETURN_IF_ERROR(AllowGpus(ruleset));

  if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 ||
      syscall(SYS_landlock_restrict_self, ruleset.get(), 0) != 0) {
    return absl::ErrnoToStatus(errno, "Landlock cannot confine this process");
  }
  return absl::OkStatus();
}

}  // namespace zerod

#ifndef ZEROD_TESTS_STORAGE_CHECKPOINT_MEMORY_FILE_SYSTEM_H_
#define ZEROD_TESTS_STORAGE_CHECKPOINT_MEMORY_FILE_SYSTEM_H_

#include <cerrno>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "core/status_macros.h"
#include "storage/file_system.h"

namespace zerod {

// A file system that knows what is synced. It takes absolute paths, and is for one thread.
class MemoryFileSystem : public FileSystem {
 public:
  enum class Change { kCreate, kWrite, kSync, kSyncDirectory, kRename, kRemove };
  struct Node;
  using Entries = std::map<std::string, std::shared_ptr<Node>>;
  struct Node {
    bool is_directory = false;
    std::string bytes, synced_bytes;
    Entries entries, synced_entries;
  };

  // Called before each change. What it returns, unless 0, is the errno with which that fails.
  std::function<int(Change)> before = [](Change) { return 0; };
  std::function<bool(Change)> ignores = [](Change) { return false; };  // For the two syncs.
  bool can_exchange = true;
  int64_t bytes_read = 0;

  // What a restart would find. `survives` says for each file and folder whether what was not synced
  // reached the disk anyway.
  MemoryFileSystem AfterPowerCut(const std::function<bool()>& survives) const {
    MemoryFileSystem result;
    result.root_ = Copy(*root_, survives);
    result.can_exchange = can_exchange;
    return result;
  }

  // For damaging a file.
  std::string& Bytes(const Path& path) { return Find(path)->bytes; }

  // Every file and folder under `dir`, with its content.
  std::map<Path, std::string> Tree(const Path& dir = "/") {
    std::map<Path, std::string> tree;
    for (const auto& [name, node] : Find(dir)->entries) {
      tree[dir / name] = node->bytes;
      tree.merge(Tree(dir / name));
    }
    return tree;
  }

  absl::StatusOr<Handle> Open(const Path& path) override {
    const std::shared_ptr<Node> node = Find(path);
    if (node == nullptr) return Error(ENOENT, path);
    if (node->is_directory) return Error(EINVAL, path);
    open_.push_back(node);
    return Handle{path, static_cast<int>(open_.size()) - 1, std::ssize(node->bytes)};
  }

  absl::StatusOr<Handle> Create(const Path& path) override {
    ZEROD_RETURN_IF_ERROR(Add(path, /*is_directory=*/false));
    return Open(path);
  }

  void Close(const Handle& file) override { open_[file.descriptor] = nullptr; }

  absl::Status Read(const Handle& file, int64_t offset, std::span<char> out) override {
    const std::string& bytes = open_[file.descriptor]->bytes;
    if (offset + out.size() > bytes.size()) return absl::DataLossError(file.path.string());
    bytes_read += bytes.copy(out.data(), out.size(), offset);
    return absl::OkStatus();
  }

  absl::Status Write(const Handle& file, int64_t offset, std::string_view bytes) override {
    ZEROD_RETURN_IF_ERROR(Error(before(Change::kWrite), file.path));
    open_[file.descriptor]->bytes.replace(offset, bytes.size(), bytes);
    return absl::OkStatus();
  }

  absl::Status Sync(const Handle& file) override {
    return SyncNode(Change::kSync, open_[file.descriptor].get(), file.path);
  }

  absl::StatusOr<Info> Examine(const Path& path) override {
    const std::shared_ptr<Node> node = Find(path);
    if (node == nullptr) return Error(ENOENT, path);
    return Info{!node->is_directory, node->is_directory, false, std::ssize(node->bytes)};
  }

  absl::StatusOr<std::vector<std::string>> List(const Path& dir) override {
    const std::shared_ptr<Node> node = Find(dir);
    if (node == nullptr || !node->is_directory) return Error(node ? ENOTDIR : ENOENT, dir);
    std::vector<std::string> names;
    for (const auto& [name, child] : node->entries) names.push_back(name);
    return names;
  }

  absl::Status CreateDirectory(const Path& dir) override { return Add(dir, /*is_directory=*/true); }

  absl::Status SyncDirectory(const Path& dir) override {
    return SyncNode(Change::kSyncDirectory, Find(dir).get(), dir);
  }

  absl::Status Rename(const Path& from, const Path& to) override {
    ZEROD_RETURN_IF_ERROR(Error(before(Change::kRename), to));
    if (Find(from) == nullptr) return Error(ENOENT, from);
    if (Find(to) != nullptr && !Find(to)->entries.empty()) return Error(ENOTEMPTY, to);
    Siblings(to)[to.filename()] = Siblings(from).extract(from.filename()).mapped();
    return absl::OkStatus();
  }

  absl::Status Exchange(const Path& a, const Path& b) override {
    ZEROD_RETURN_IF_ERROR(Error(can_exchange ? before(Change::kRename) : ENOSYS, b));
    std::swap(Siblings(a).at(a.filename()), Siblings(b).at(b.filename()));
    return absl::OkStatus();
  }

  absl::Status Remove(const Path& path) override {
    ZEROD_RETURN_IF_ERROR(Error(before(Change::kRemove), path));
    const std::shared_ptr<Node> node = Find(path);
    if (node == nullptr || !node->entries.empty()) return Error(node ? ENOTEMPTY : ENOENT, path);
    Siblings(path).erase(path.filename());
    return absl::OkStatus();
  }

 private:
  static absl::Status Error(int error, const Path& path) {
    return absl::ErrnoToStatus(error, path.string());
  }

  static std::shared_ptr<Node> Copy(const Node& node, const std::function<bool()>& survives) {
    const bool lucky = survives();
    auto copy = std::make_shared<Node>(Node{node.is_directory});
    copy->bytes = copy->synced_bytes = lucky ? node.bytes : node.synced_bytes;
    for (const auto& [name, child] : lucky ? node.entries : node.synced_entries) {
      copy->entries[name] = copy->synced_entries[name] = Copy(*child, survives);
    }
    return copy;
  }

  std::shared_ptr<Node> Find(const Path& path) const {
    std::shared_ptr<Node> node = root_;
    for (const Path& part : path.relative_path()) {
      if (!node->entries.contains(part)) return nullptr;
      node = node->entries.at(part);
    }
    return node;
  }

  Entries& Siblings(const Path& path) { return Find(path.parent_path())->entries; }

  absl::Status Add(const Path& path, bool is_directory) {
    ZEROD_RETURN_IF_ERROR(Error(before(Change::kCreate), path));
    if (Find(path.parent_path()) == nullptr) return Error(ENOENT, path);
    if (Find(path) != nullptr) return Error(EEXIST, path);
    Siblings(path)[path.filename()] = std::make_shared<Node>(Node{is_directory});
    return absl::OkStatus();
  }

  absl::Status SyncNode(Change change, Node* node, const Path& path) const {
    ZEROD_RETURN_IF_ERROR(Error(node == nullptr ? ENOENT : before(change), path));
    if (ignores(change)) return absl::OkStatus();
    node->synced_bytes = node->bytes;
    node->synced_entries = node->entries;
    return absl::OkStatus();
  }

  std::shared_ptr<Node> root_ = std::make_shared<Node>(Node{.is_directory = true});
  std::vector<std::shared_ptr<Node>> open_;
};

}  // namespace zerod

#endif  // ZEROD_TESTS_STORAGE_CHECKPOINT_MEMORY_FILE_SYSTEM_H_

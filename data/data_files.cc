#include "data/data_files.h"

#include <fnmatch.h>

#include <algorithm>
#include <iterator>
#include <set>
#include <string>

#include "core/url.h"
#include "data/readers/bad_data.h"
#include "storage/files.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

bool HasWildcard(const fs::path& path) {
  return path.native().find_first_of("*?[") != std::string::npos;
}

bool Exists(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(path, ignored);
}

// The empty path is the working directory.
std::set<fs::path> Entries(const fs::path& dir) {
  std::set<fs::path> entries;
  for (const fs::directory_entry& entry : fs::directory_iterator(dir.empty() ? "." : dir)) {
    const fs::path name = entry.path().filename();
    if (!name.native().starts_with('.') && !IsFile(entry.path() / "state/zerod.lock")) {
      entries.insert(dir / name);
    }
  }
  return entries;
}

// Follows links, and enters each folder once.
void ListFolder(const fs::path& dir, std::set<fs::path>& entered, std::vector<fs::path>& files) {
  if (!entered.insert(fs::canonical(dir)).second) return;
  for (const fs::path& entry : Entries(dir)) {
    if (IsDirectory(entry)) {
      ListFolder(entry, entered, files);
    } else {
      files.push_back(entry);
    }
  }
}

// Adds what the parts from `part` to `end` match under `at`. As in a shell, ** follows no link.
void Match(const fs::path& at, const fs::path::iterator& part, const fs::path::iterator& end,
           std::set<fs::path>& matches) {
  if (part == end) {
    if (Exists(at)) matches.insert(at);
    return;
  }
  const fs::path::iterator rest = std::next(part);
  if (!HasWildcard(*part) || Exists(at / *part)) return Match(at / *part, rest, end, matches);
  if (!at.empty() && !IsDirectory(at)) return;
  const bool any_depth = *part == "**" && rest != end;
  if (any_depth) Match(at, rest, end, matches);
  for (const fs::path& entry : Entries(at)) {
    if (any_depth) {
      if (fs::is_directory(fs::symlink_status(entry))) Match(entry, part, end, matches);
    } else if (fnmatch(part->c_str(), entry.filename().c_str(), 0) == 0) {
      Match(entry, rest, end, matches);
    }
  }
}

std::vector<fs::path> ListGlob(const fs::path& glob) {
  std::set<fs::path> matches;
  Match({}, glob.begin(), glob.end(), matches);
  std::set<fs::path> entered;
  std::vector<fs::path> files;
  for (const fs::path& match : matches) {
    if (IsDirectory(match)) {
      ListFolder(match, entered, files);
    } else {
      files.push_back(match);
    }
  }
  // A file may match, and lie in a folder that does.
  std::ranges::sort(files);
  files.erase(std::ranges::unique(files).begin(), files.end());
  return files;
}

}  // namespace

absl::StatusOr<DataFiles> ListDataFiles(const fs::path& data) {
  DataFiles listed;
  try {
    if (IsDirectory(data)) {
      listed.kind = DataFiles::Kind::kFolder;
      std::set<fs::path> entered;
      ListFolder(data, entered, listed.files);
    } else if (fs::exists(data)) {
      listed.files = {data};
    } else if (HasWildcard(data)) {
      listed = {DataFiles::Kind::kGlob, ListGlob(data)};
      if (listed.files.empty()) return BadData("no file matches '", data.string(), "'");
    } else {
      return BadData("there is no file or folder '", data.string(),
                     "'. Name text, JSON, CSV or Parquet: a file, a folder, or a glob in quotes");
    }
  } catch (const fs::filesystem_error& error) {
    return BadData("cannot read ", error.path1().string(), ": ", error.code().message());
  }
  return listed;
}

fs::path DataBase(const fs::path& data) {
  if (!HasWildcard(data)) return data;
  if (IsUrl(data.native())) return DataBase(data.parent_path());
  fs::path base;
  for (const fs::path& part : data) {
    if (HasWildcard(part) && !Exists(base / part)) break;
    base /= part;
  }
  return base.empty() ? "." : base;
}

}  // namespace zerod

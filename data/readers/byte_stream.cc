#include "data/readers/byte_stream.h"

#define ZLIB_CONST
#include <zlib.h>
#include <zstd.h>

#include <algorithm>
#include <new>
#include <span>
#include <string_view>
#include <utility>

#include "core/status_macros.h"
#include "data/readers/bad_data.h"

namespace zerod {

class ByteStream::Decompressor {
 public:
  Decompressor() = default;
  Decompressor(const Decompressor&) = delete;
  Decompressor& operator=(const Decompressor&) = delete;
  virtual ~Decompressor() = default;

  // Removes from the front of `in` what it used, and from that of `out` what it filled.
  virtual absl::Status Step(std::string_view& in, std::span<char>& out) = 0;

  // Whether the file may end here: an archive may be several, one after another.
  bool at_boundary() const { return at_boundary_; }

 protected:
  bool at_boundary_ = false;
};

namespace {

constexpr size_t kInputBytes = size_t{64} << 10;

class Gzip final : public ByteStream::Decompressor {
 public:
  Gzip() {
    constexpr int kWithGzipHeader = 16;
    if (inflateInit2(&stream_, MAX_WBITS + kWithGzipHeader) != Z_OK) throw std::bad_alloc();
  }
  ~Gzip() override { inflateEnd(&stream_); }

  absl::Status Step(std::string_view& in, std::span<char>& out) override {
    if (at_boundary_) {
      // Block devices and some archivers pad with zeros.
      in.remove_prefix(std::min(in.find_first_not_of('\0'), in.size()));
      if (in.empty()) return absl::OkStatus();
      inflateReset(&stream_);
    }
    stream_.next_in = reinterpret_cast<const Bytef*>(in.data());
    stream_.avail_in = in.size();
    stream_.next_out = reinterpret_cast<Bytef*>(out.data());
    stream_.avail_out = out.size();
    const int result = inflate(&stream_, Z_NO_FLUSH);
    if (result != Z_OK && result != Z_STREAM_END && result != Z_BUF_ERROR) {
      return BadData("gzip: ", stream_.msg != nullptr ? stream_.msg : zError(result));
    }
    at_boundary_ = result == Z_STREAM_END;
    in.remove_prefix(in.size() - stream_.avail_in);
    out = out.last(stream_.avail_out);
    return absl::OkStatus();
  }

 private:
  z_stream stream_{};
};

class Zstd final : public ByteStream::Decompressor {
 public:
  Zstd() : context_(ZSTD_createDCtx()) {
    if (context_ == nullptr) throw std::bad_alloc();
    // Large corpora are often made with `zstd --long=31`.
    ZSTD_DCtx_setParameter(context_, ZSTD_d_windowLogMax, 31);
  }
  ~Zstd() override { ZSTD_freeDCtx(context_); }

  absl::Status Step(std::string_view& in, std::span<char>& out) override {
    if (at_boundary_ && in.empty()) return absl::OkStatus();
    ZSTD_inBuffer input{in.data(), in.size(), 0};
    ZSTD_outBuffer output{out.data(), out.size(), 0};
    const size_t result = ZSTD_decompressStream(context_, &output, &input);
    if (ZSTD_isError(result) != 0) return BadData("zstd: ", ZSTD_getErrorName(result));
    at_boundary_ = result == 0;
    in.remove_prefix(input.pos);
    out = out.subspan(output.pos);
    return absl::OkStatus();
  }

 private:
  ZSTD_DCtx* context_;
};

std::unique_ptr<ByteStream::Decompressor> DecompressorFor(std::string_view start) {
  if (start.starts_with("\x1f\x8b")) return std::make_unique<Gzip>();
  // pzstd begins with a skippable frame.
  if (start == "\x28\xb5\x2f\xfd" || start == "\x50\x2a\x4d\x18") return std::make_unique<Zstd>();
  return nullptr;
}

}  // namespace

ByteStream::ByteStream(File file, std::unique_ptr<Decompressor> decompressor)
    : file_(std::move(file)), decompressor_(std::move(decompressor)) {}
ByteStream::ByteStream(ByteStream&&) noexcept = default;
ByteStream& ByteStream::operator=(ByteStream&&) noexcept = default;
ByteStream::~ByteStream() = default;

absl::StatusOr<ByteStream> ByteStream::Open(const std::filesystem::path& path) {
  ZEROD_ASSIGN_OR_RETURN(File file, File::Open(path));
  ZEROD_ASSIGN_OR_RETURN(const std::string start, file.ReadStart(4));
  return ByteStream(std::move(file), DecompressorFor(start));
}

absl::Status ByteStream::ReadStored(size_t count, std::string& out) {
  const int64_t length = std::min(static_cast<int64_t>(count), file_.size() - offset_);
  out.resize(out.size() + length);
  return file_.ReadAt(std::exchange(offset_, offset_ + length), std::span(out).last(length));
}

absl::Status ByteStream::Read(size_t count, std::string& out) {
  if (!compressed()) return ReadStored(count, out);
  out.resize(out.size() + count);
  std::span<char> space = std::span(out).last(count);
  while (!space.empty()) {
    if (used_ == input_.size()) {
      input_.clear();
      used_ = 0;
      ZEROD_RETURN_IF_ERROR(ReadStored(kInputBytes, input_));
    }
    std::string_view in = std::string_view(input_).substr(used_);
    const size_t space_before = space.size();
    if (const absl::Status step = decompressor_->Step(in, space); !step.ok()) {
      return BadData(path().string(), " is damaged (", step.message(), "). Fetch or pack it again");
    }
    used_ = input_.size() - in.size();
    if (!input_.empty() || space.size() < space_before) continue;
    if (decompressor_->at_boundary()) break;
    return BadData(path().string(), " is a truncated archive. Fetch or pack it again");
  }
  out.resize(out.size() - space.size());
  return absl::OkStatus();
}

}  // namespace zerod

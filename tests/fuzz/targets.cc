#include "tests/fuzz/targets.h"

#include <cstdlib>
#include <iostream>

#include "absl/strings/str_split.h"
#include "storage/files.h"
#include "tests/support/model_fixture.h"
#include "tests/support/paths.h"
#include "tests/support/temp_dir.h"

namespace zerod::fuzz {

std::span<const Target* const> Targets() {
  static constexpr const Target* kAll[] = {
      &kConfig,       &kModelConfig, &kSafetensors, &kManifest, &kTokenizer, &kJinja,
      &kChatTemplate, &kRows,        &kSplits,      &kUrl,      &kJobFlags,  &kDescription,
      &kPeftAdapter,  &kFourBit,     &kAddedTokens, &kReplicas, &kBatcher,   &kPage};
  return kAll;
}

std::string_view Part(std::string_view input, size_t index) {
  const std::vector<std::string_view> parts = absl::StrSplit(input, kNextPart);
  return index < parts.size() ? parts[index] : "";
}

void Require(bool holds, std::string_view promise) {
  if (holds) return;
  std::cerr << "a promise is broken: " << promise << "\n";
  std::abort();
}

absl::Status Verdict(absl::Status status, absl::StatusCode code) {
  if (!status.ok() && status.code() != code) Require(false, status.ToString());
  return status;
}

std::string SourceFile(std::string_view path) { return ReadFile(SourcePath(path)).value(); }

std::filesystem::path WriteScratch(const std::filesystem::path& name, std::string_view content) {
  static const TempDir dir;
  std::filesystem::remove(dir / name);  // ext4 would flush a file that is overwritten.
  return dir.Write(name, content);
}

const std::filesystem::path& ModelDir() {
  static const std::filesystem::path dir = [] {
    WriteScratch("model/tokenizer_config.json", R"({"eos_token": "<|endoftext|>"})");
    const std::filesystem::path file =
        WriteScratch("model/chat_template.jinja",
                     "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
                     "{{ m.role }}: {{ m.content }}{{ m.tool_calls | default('') }}{{ eos_token }}"
                     "{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}");
    ModelFixture model = ModelFixture::Gpt2();
    model.files = 0;
    return model.Write(file.parent_path());
  }();
  return dir;
}

}  // namespace zerod::fuzz

#include <zstd.h>

#include <algorithm>
#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "core/status_macros.h"
#include "data/data_sources.h"
#include "data/read_rows.h"
#include "data/splits.h"
#include "data/tokenizer/unicode.h"
#include "tests/fuzz/targets.h"

namespace zerod::fuzz {
namespace {

using std::string_literals::operator""s;

constexpr const char* kNames[] = {"a.jsonl", "a.csv", "a.tsv", "a"};
constexpr int64_t kRowTokens = 64;

// A byte that chooses among kNames, and the file.
std::vector<std::string> RowSeeds() {
  constexpr std::string_view kRow = R"({"text": "ab"})";
  std::string packed(ZSTD_compressBound(kRow.size()), '\0');
  packed.resize(ZSTD_compress(packed.data(), packed.size(), kRow.data(), kRow.size(), 1));
  return {
      absl::StrCat("0", packed),
      "3\x1f\x8b\x08\0\0\0\0\0\0\x03\x4b\x4c\x02\0\x6d\x48\x83\x9e\x02\0\0\0"s,  // gzip of "ab"
      "3\xff\xfe"
      "a\0\r\0\n\0\x3d\xd8\0\xde"s,
      "3plain text, é\r\n<|endoftext|>",
      R"(0{"input_ids": [1, 2.0, 3, 0], "labels": [-100, 2, 3, 4], "attention_mask": [1, 1, true, 0]}
{"prompt": "a", "completion": 7, "a key of sixty bytes, which a warning shows no more than...é": NaN})",
      R"(0[{"instruction": "a", "input": "b", "output": "c", "system": "s", "history": [["q", "a"]]},
 {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a", "weight": 1},
   {"from": "function_call", "value": "{\"name\": \"f\", \"arguments\": \"{}\"}"}]}])",
      R"(0{
 "tools": [{"name": "f"}], "messages": [{"role": "user", "content": [{"text": "q"}]},
  {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{\"a\": 1}"}}]},
  {"role": "tool", "content": {"b": 2}}]})",
      "1sep=;\nprompt; completion;\n\"a \"\"b\"\"\nc\" ; d;\n",
      R"(1prompt,completion
"[{""role"": ""user"", ""content"": ""q""}]","[{""role"": ""assistant"", ""content"": ""a""}]")",
      "2\xef\xbb\xbftext\tid\n\"a\" b\t1\n"};
}

absl::Status CheckRow(TokenRow row) {
  Require(!row.ids.empty() && std::ssize(row.ids) <= kRowTokens, "a row has its length");
  Require(row.labels.size() == row.ids.size(), "each token has a label");
  const auto is_token = [](int32_t id) { return id >= 0 && id <= 256; };
  Require(std::ranges::all_of(row.ids, is_token), "ids are in the vocabulary");
  for (const int32_t label : row.labels) {
    Require(label == kNoTarget || is_token(label), "labels are in the vocabulary");
  }
  return absl::OkStatus();
}

absl::Status RunRows(std::string_view input) {
  static DataRequest request{.model_dir = ModelDir(),
                             .vocab = 257,
                             .eos_token = 256,
                             .text_row_tokens = kRowTokens,
                             .max_row_tokens = kRowTokens,
                             .example_row_tokens = kRowTokens};
  static ExampleMaker maker(request);
  if (input.empty()) return absl::InvalidArgumentError("no file");
  request.data =
      WriteScratch(kNames[static_cast<uint8_t>(input[0]) % std::size(kNames)], input.substr(1));

  Warnings warnings;
  const absl::StatusOr<std::vector<Source>> sources = ChooseSources(request, warnings);
  ZEROD_RETURN_IF_ERROR(Verdict(sources.status()));
  if (sources->at(0).format == DataFormat::kParquet) {
    return absl::InvalidArgumentError("Arrow reads it, in another process");
  }
  const absl::StatusOr<ReadTotals> totals =
      ReadRows(request, *sources, warnings, maker, {.sink = CheckRow, .max_bytes = 1 << 16});
  ZEROD_RETURN_IF_ERROR(Verdict(totals.status()));
  for (const std::string& warning : totals->warnings) {
    Require(ValidUtf8Length(warning) == warning.size(), "a warning is UTF-8");
  }
  return absl::OkStatus();
}

// A data set's card, a line for each of its files, and --split.
std::vector<std::string> SplitSeeds() {
  return {
      absl::StrCat(R"(---
configs:
- config_name: default
  data_files:
  - split: train_sft
    path: ["./a/*.json", 'b-[0-9]?.csv']
  - split: test
    path:
    - held/**
- config_name: en
  data_files: en/*
---
text)",
                   kNextPart, "a/1.json\nb-01.csv\nheld/x\nen/y", kNextPart, "train_sft,EN/train"),
      absl::StrCat(kNextPart, "train/c4-train.0007.json.gz\ndev-00000-of-00002.parquet\nloose",
                   kNextPart)};
}

absl::Status RunSplits(std::string_view input) {
  const SplitFinder finder(Part(input, 0));
  std::set<Split> splits;
  for (const std::string_view file : absl::StrSplit(Part(input, 1), '\n'))
    splits.insert(finder.Of(file));
  absl::Status status;
  for (const bool held_out : {false, true}) {
    const absl::StatusOr<std::set<Split>> chosen =
        ChooseSplits(splits, {.split = std::string(Part(input, 2)), .held_out = held_out});
    status.Update(Verdict(chosen.status()));
    Require(!chosen.ok() || (!chosen->empty() && std::ranges::includes(splits, *chosen)),
            "some of the data's own splits are chosen");
  }
  return status;
}

}  // namespace

const Target kRows = {"rows", RowSeeds, RunRows};
const Target kSplits = {"splits", SplitSeeds, RunSplits};

}  // namespace zerod::fuzz

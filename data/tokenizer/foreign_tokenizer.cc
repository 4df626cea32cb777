#include "data/tokenizer/foreign_tokenizer.h"

#include "core/status_macros.h"

namespace zerod {

using Json = nlohmann::json;

absl::StatusOr<Pipeline> ForeignTokenizer::Load() {
  ZEROD_ASSIGN_OR_RETURN(const Json found, transformers->Call("tokenizer", {{"folder", dir}}));
  Pipeline pipeline;
  found.at("leading").get_to(pipeline.leading_ids);
  found.at("trailing").get_to(pipeline.trailing_ids);
  for (const Json& id : found.at("added")) pipeline.added_ids.insert(id.get<int32_t>());
  if (const Json& eos = found.at("eos"); !eos.is_null()) pipeline.eos_id = eos.get<int32_t>();
  found.at("named").get_to(named_tokens);
  return pipeline;
}

absl::Status ForeignTokenizer::Encode(std::string_view text, Place place,
                                      std::span<const Span> spans, Encoding& out,
                                      std::vector<bool>* marks) const {
  Json request = {{"folder", dir},
                  {"text", text},
                  {"continues", place == Place::kAfterCut},
                  {"spans", Json::array()}};
  for (const Span& span : spans) request["spans"].push_back({span.begin, span.end});
  ZEROD_ASSIGN_OR_RETURN(const Json reply, transformers->Call("encode", request));
  for (const Json& id : reply.at("ids")) out.ids.push_back(id);
  if (marks == nullptr) return absl::OkStatus();
  for (const Json& mark : reply.at("marks")) marks->push_back(mark);
  return absl::OkStatus();
}

std::string ForeignTokenizer::Decode(std::span<const int32_t> ids) const {
  return transformers
      ->Call("decode", {{"folder", dir}, {"ids", std::vector(ids.begin(), ids.end())}})
      .value_or("<unknown>");
}

}  // namespace zerod

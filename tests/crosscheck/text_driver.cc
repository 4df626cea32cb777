// Lets the cross-checks call the tokenizer, the chat template and the Jinja under it. It answers
// each line of JSON on standard input with one of its own, which may be {"error": message}:
//
//   {"model": DIR}                      loads the folder's tokenizer and chat template
//   {"model": DIR, "template": FILE}    with this template
//   {"text": TEXT}                      the ids, those of the document, and the decoded text
//   {"messages": [...], "tools": ...}   the text, the ids and which are targets
//   {"jinja": SOURCE, "variables": {}}  the text

#include <iostream>
#include <nlohmann/json.hpp>
#include <string>

#include "core/status_macros.h"
#include "data/chat/chat_template.h"
#include "data/jinja/template.h"
#include "data/tokenizer/tokenizer.h"

namespace zerod {
namespace {

using Json = nlohmann::ordered_json;

class Driver {
 public:
  absl::Status Answer(Json& request, Json& reply) {
    const auto text = [&](const char* key) { return request.value(key, std::string()); };
    if (request.contains("jinja")) return Render(text("jinja"), request["variables"], reply);
    if (request.contains("model")) {
      if (text("model") != model_) tokenizer_ = Tokenizer::LoadFolder(text("model"));
      model_ = text("model");
      ZEROD_RETURN_IF_ERROR(tokenizer_.status());
      chat_ = ChatTemplate::Load(model_, *tokenizer_, text("template"));
      return absl::OkStatus();
    }
    ZEROD_RETURN_IF_ERROR(tokenizer_.status());
    if (request.contains("text")) {
      Encoding plain;
      Encoding document;
      ZEROD_RETURN_IF_ERROR(tokenizer_->Encode(text("text"), plain));
      ZEROD_RETURN_IF_ERROR(tokenizer_->EncodeDocument(text("text"), document));
      reply["ids"] = plain.ids;
      reply["document"] = document.ids;
      reply["decoded"] = tokenizer_->Decode(plain.ids);
      return absl::OkStatus();
    }
    ZEROD_RETURN_IF_ERROR(chat_.status());
    ZEROD_ASSIGN_OR_RETURN(const auto chat,
                           chat_->Encode(request["messages"], request.value("tools", Json())));
    reply["text"] = chat.text;
    reply["ids"] = chat.ids;
    reply["targets"] = std::vector<int32_t>(chat.is_target.begin(), chat.is_target.end());
    return absl::OkStatus();
  }

 private:
  static absl::Status Render(const std::string& source, const Json& given, Json& reply) {
    ZEROD_ASSIGN_OR_RETURN(const auto compiled, jinja::Template::Compile(source, "template"));
    jinja::Variables variables;
    for (auto entry = given.begin(); entry != given.end(); ++entry) {
      ZEROD_ASSIGN_OR_RETURN(jinja::Value value, jinja::FromJson(*entry));
      variables.emplace_back(entry.key(), std::move(value));
    }
    ZEROD_ASSIGN_OR_RETURN(const jinja::Rendering rendering, compiled.Render(variables));
    reply["text"] = rendering.text;
    return absl::OkStatus();
  }

  std::string model_;
  absl::StatusOr<Tokenizer> tokenizer_;
  absl::StatusOr<ChatTemplate> chat_;
};

}  // namespace
}  // namespace zerod

int main() {
  using zerod::Json;
  std::ios::sync_with_stdio(false);
  std::cin.tie(nullptr);
  zerod::Driver driver;
  for (std::string line; std::getline(std::cin, line);) {
    Json request = Json::parse(line);
    Json reply = Json::object();
    const absl::Status status = driver.Answer(request, reply);
    if (!status.ok()) reply["error"] = std::string(status.message());
    std::cout << reply.dump(-1, ' ', false, Json::error_handler_t::replace) << '\n';
  }
}

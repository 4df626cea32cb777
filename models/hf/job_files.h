// What a job's description changes in the files that are exported with its weights.

#ifndef ZEROD_MODELS_HF_JOB_FILES_H_
#define ZEROD_MODELS_HF_JOB_FILES_H_

#include <map>
#include <string>

namespace zerod {

// The key of a job's description for the text of its --chat-template, if it has one.
inline constexpr char kChatTemplateKey[] = "chat_template";

// A model's `files`, with the job's own chat template, if any, in place of all of the model's.
std::map<std::string, std::string> WithJobsChatTemplate(
    std::map<std::string, std::string> files,
    const std::map<std::string, std::string>& description);

}  // namespace zerod

#endif  // ZEROD_MODELS_HF_JOB_FILES_H_

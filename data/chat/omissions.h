// Finds what a chat template has left out of a chat.

#ifndef ZEROD_DATA_CHAT_OMISSIONS_H_
#define ZEROD_DATA_CHAT_OMISSIONS_H_

#include <set>
#include <string>

#include "data/chat/answers.h"

namespace zerod {

struct Omissions {
  std::set<std::string> texts;  // Each reads on from "the chat template leaves out".
  std::set<std::string> keys;   // Any others, such as "messages[].name".
};

// A value is left out if a line of one of its texts is not in the rendering, or if the rendering is
// the same without it.
Omissions FindOmissions(const AnswerFinder& finder, const Chat& chat, const RenderedChat& rendered);

}  // namespace zerod

#endif  // ZEROD_DATA_CHAT_OMISSIONS_H_

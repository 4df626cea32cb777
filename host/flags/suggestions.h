// What somebody who has mistyped a command or a flag may have meant.

#ifndef ZEROD_HOST_FLAGS_SUGGESTIONS_H_
#define ZEROD_HOST_FLAGS_SUGGESTIONS_H_

#include <string>
#include <string_view>

namespace CLI {
class App;
}  // namespace CLI

namespace zerod {

// Each returns words that go on after "unknown argument 'x'", or nothing.
std::string SuggestCommand(const CLI::App& app, std::string_view wrong);
// It also knows the names that the Trainer, TRL and Axolotl use. `dashes` go before a name.
std::string SuggestFlag(const CLI::App& app, std::string_view wrong,
                        std::string_view dashes = "--");

}  // namespace zerod

#endif  // ZEROD_HOST_FLAGS_SUGGESTIONS_H_

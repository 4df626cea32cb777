// A parsed template.

#ifndef ZEROD_DATA_JINJA_SYNTAX_H_
#define ZEROD_DATA_JINJA_SYNTAX_H_

#include <string>
#include <vector>

#include "data/jinja/value.h"

namespace zerod::jinja {

struct Expression {
  enum class Kind {
    kConstant,
    kCaptured,  // The text of the block whose filters these are.
    kVariable,  // name
    kList,      // [parts]
    kTuple,     // (parts)
    kDict,      // {0: 1, 2: 3, ...}
    kCall,      // 0(the others)
    kCompare,   // 0 names[0] 1 names[1] 2 ...
    kChoice,    // 0 if 1 else 2
    // From here on, part 0 is evaluated first, and is the subject.
    kAttribute,  // 0.name
    kItem,       // 0[1]
    kSlice,      // 0[1:2:3]
    kFilter,     // 0 | name(the others)
    kTest,       // 0 is name(the others)
    kSpread,     // *0, among arguments
    kNot,        // not 0
    kSign,       // name 0
    kCalculate,  // 0 name 1
    kAnd,        // 0 and 1
    kOr,         // 0 or 1
  };

  Kind kind = Kind::kConstant;
  int line = 0;
  int height = 1;
  std::string name;
  Value constant;
  std::vector<Expression> parts;
  std::vector<std::string> names;  // Of the last arguments, or a comparison's symbols.
};

struct Statement;
using Block = std::vector<Statement>;

struct Statement {
  enum class Kind {
    kPrint,       // Expression 0. With a block, it is a filter tag.
    kIf,          // A block for each expression, and perhaps one more for `else`.
    kFor,         // for target in 0 [if 1], with a block and perhaps one more for `else`.
    kSet,         // set target = 0, which may use a block's text.
    kMacro,       // The target has its name and its parameters, and the expressions their defaults.
    kGeneration,  // A block.
    kBreak,
    kContinue,
  };

  Kind kind = Kind::kPrint;
  int line = 0;
  Expression target;
  std::vector<Expression> expressions;
  std::vector<Block> blocks;
};

}  // namespace zerod::jinja

#endif  // ZEROD_DATA_JINJA_SYNTAX_H_

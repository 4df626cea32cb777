// ProcessGroupGloo.hpp includes this and needs nothing from it. See context.h.

// Turns a kernel's stray accesses into errors that name the line of source.
#pragma once

#include <signal.h>

#include <string>

namespace emulator {

// While one lives, a segmentation fault or an integer division by zero on this thread calls fail().
class CatchFaults {
 public:
  CatchFaults();
  ~CatchFaults();
};

// The lines of the project's source on the caller's stack, innermost first, one a line.
std::string source_lines();

}  // namespace emulator

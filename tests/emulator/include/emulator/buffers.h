// A call's buffers, moved to where a stray access is caught.
#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#pragma GCC visibility push(default)

namespace emulator {

struct CallBuffer {
  std::string name;
  void** data;  // points to the copy while the call runs
  size_t bytes;
  bool is_result;
};

// Runs `call`, one at a time in the process, on copies that end at a guard page. Operands are read-only, and results
// start as poison, unless one aliases the other. Throws if the call wrote just outside a buffer.
void with_guarded_buffers(const std::vector<CallBuffer>& buffers, const std::function<void()>& call);

}  // namespace emulator

#pragma GCC visibility pop

#include "faults.h"

#include <dlfcn.h>
#include <execinfo.h>

#include <cstdio>
#include <sstream>
#include <thread>

#include "emulator/threads.h"
#include "guarded.h"

namespace emulator {
namespace {

struct sigaction previous[NSIG];
std::thread::id launching_thread;

void on_fault(int signal, siginfo_t* info, void*) {
  if (std::this_thread::get_id() != launching_thread) {
    sigaction(signal, &previous[signal], nullptr);  // the instruction runs again, and faults into that handler
    return;
  }
  if (signal == SIGFPE) fail("an integer was divided by zero");
  fail("an access out of bounds, or a write to an operand, at " + Guarded::describe(info->si_addr));
}

}  // namespace

CatchFaults::CatchFaults() {
  launching_thread = std::this_thread::get_id();
  struct sigaction action = {};
  action.sa_sigaction = on_fault;
  action.sa_flags = SA_SIGINFO | SA_NODEFER;  // the handler never returns, so the signal must stay unblocked
  for (int signal : {SIGSEGV, SIGBUS, SIGFPE}) sigaction(signal, &action, &previous[signal]);
}

CatchFaults::~CatchFaults() {
  for (int signal : {SIGSEGV, SIGBUS, SIGFPE}) sigaction(signal, &previous[signal], nullptr);
}

std::string source_lines() {
  void* frames[16];
  std::string lines;
  for (int i = 0, count = backtrace(frames, std::size(frames)); i < count; ++i) {
    Dl_info library;
    if (!dladdr(frames[i], &library) || !std::string_view(library.dli_fname).ends_with("kernels.so")) continue;
    std::ostringstream command;
    command << "addr2line --inlines -e '" << library.dli_fname << "' " << std::hex
            << static_cast<char*>(frames[i]) - static_cast<char*>(library.dli_fbase) - 1;
    FILE* output = popen(command.str().c_str(), "r");
    if (!output) break;
    for (char line[1024]; fgets(line, sizeof line, output);) {
      const std::string text(line);
      if (text.find("/include/") == text.npos) lines += "\n  at " + text.substr(0, text.find_first_of("(\n"));
    }
    pclose(output);
  }
  return lines;
}

}  // namespace emulator

// Kernels are compiled with -fsanitize=alignment, which calls this where a GPU would report a misaligned address.
extern "C" __attribute__((visibility("default"))) void __ubsan_handle_type_mismatch_v1_abort(void*, void* address) {
  emulator::fail("a misaligned access at " + emulator::Guarded::describe(address));
}

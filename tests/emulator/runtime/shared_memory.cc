#include "emulator/shared_memory.h"

#include <link.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "block_memory.h"
#include "emulator/threads.h"

namespace emulator {
namespace {

// Where each kind of shared memory starts among the 32-bit addresses.
constexpr uint32_t kDynamicBase = 1024, kStaticBase = 256 * 1024;

struct Copy {
  void* target;
  int bytes, group;
  char data[16];
};

struct Copies {
  std::vector<Copy> in_flight;
  int committed = 0;
};

BlockMemory* memory;
Copies copies[1024];

// The calling thread's storage for the library that `variable` belongs to.
std::span<char> thread_local_storage(const void* variable) {
  std::span<char> found(static_cast<char*>(const_cast<void*>(variable)), 1);
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t, void* closure) -> int {
        auto& found = *static_cast<std::span<char>*>(closure);
        char* begin = static_cast<char*>(library->dlpi_tls_data);
        for (const auto& segment : std::span(library->dlpi_phdr, library->dlpi_phnum)) {
          if (segment.p_type != PT_TLS || !begin) continue;
          if (found.data() < begin || found.data() >= begin + segment.p_memsz) continue;
          found = {begin, segment.p_memsz};
          return true;
        }
        return false;
      },
      &found);
  return found;
}

bool fits(ptrdiff_t offset, size_t bytes, size_t size) { return offset >= 0 && offset + bytes <= size; }

}  // namespace

BlockMemory::BlockMemory(int dynamic_bytes, const void* module_tls)
    : dynamic("the dynamic shared memory", dynamic_bytes, 1024), statics(thread_local_storage(module_tls)) {
  memory = this;
}

void BlockMemory::start_block() {
  std::memset(dynamic.data(), kPoison, dynamic.size());
  std::memset(statics.data(), kPoison, statics.size());
  for (Copies& thread : std::span(copies, blockDim.x)) thread.in_flight.clear(), thread.committed = 0;
}

char* dynamic_shared_memory() { return memory->dynamic.data(); }

uint32_t to_shared_address(const void* pointer, size_t bytes) {
  const char* byte = static_cast<const char*>(pointer);
  if (const ptrdiff_t offset = byte - memory->dynamic.data(); fits(offset, bytes, memory->dynamic.size())) {
    return kDynamicBase + offset;
  }
  if (const ptrdiff_t offset = byte - memory->statics.data(); fits(offset, bytes, memory->statics.size())) {
    return kStaticBase + offset;
  }
  fail("expected shared memory at " + Guarded::describe(pointer));
}

char* from_shared_address(uint32_t address, size_t bytes) {
  char* pointer = address < kStaticBase ? memory->dynamic.data() + address - kDynamicBase
                                        : memory->statics.data() + address - kStaticBase;
  to_shared_address(pointer, bytes);
  return pointer;
}

void require_aligned(const void* pointer, size_t bytes, const char* instruction) {
  if (reinterpret_cast<uintptr_t>(pointer) & (bytes - 1)) {
    fail(std::string("a misaligned ") + instruction + " at " + Guarded::describe(pointer));
  }
}

void start_copy(void* shared, const void* global, int bytes, int source_bytes) {
  to_shared_address(shared, bytes);
  require_aligned(shared, bytes, "cp.async");
  Copies& mine = copies[threadIdx.x];
  Copy copy{shared, bytes, mine.committed, {}};
  if (source_bytes) {
    require_aligned(global, bytes, "cp.async");
    std::memcpy(copy.data, global, source_bytes);
  }
  mine.in_flight.push_back(copy);
  std::memset(shared, kPoison, bytes);
}

void commit_copies() { ++copies[threadIdx.x].committed; }

void wait_copies(int pending_groups) {
  Copies& mine = copies[threadIdx.x];
  auto copy = mine.in_flight.begin();
  for (; copy != mine.in_flight.end() && copy->group < mine.committed - pending_groups; ++copy) {
    std::memcpy(copy->target, copy->data, copy->bytes);
  }
  mine.in_flight.erase(mine.in_flight.begin(), copy);
}

}  // namespace emulator

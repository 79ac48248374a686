// The running block's shared memory, and the asynchronous copies into it.
#pragma once

#include <cstddef>
#include <cstdint>

#pragma GCC visibility push(default)

namespace emulator {

// As every floating type this is NaN, and as an integer -1.
constexpr unsigned char kPoison = 0xff;

char* dynamic_shared_memory();

// Between pointers and the 32-bit addresses of PTX. Both fail unless `bytes` bytes from there on are shared memory.
uint32_t to_shared_address(const void* pointer, size_t bytes = 0);
char* from_shared_address(uint32_t address, size_t bytes = 0);

// Fails unless `pointer` is a multiple of `bytes`.
void require_aligned(const void* pointer, size_t bytes, const char* instruction);

// cp.async of 4, 8 or 16 bytes, of which `source_bytes` are read and the rest are zeros. The target holds poison until
// this thread waits for the copy's group.
void start_copy(void* shared, const void* global, int bytes, int source_bytes);
void commit_copies();
void wait_copies(int pending_groups);

}  // namespace emulator

#pragma GCC visibility pop

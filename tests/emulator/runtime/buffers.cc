#include "emulator/buffers.h"

#include <cstring>
#include <map>
#include <mutex>

#include "guarded.h"

namespace emulator {

void with_guarded_buffers(const std::vector<CallBuffer>& buffers, const std::function<void()>& call) {
  constexpr size_t kAlignment = 16;  // the least that XLA promises on a GPU
  static std::mutex mutex;
  const std::lock_guard lock(mutex);

  struct Copy : Guarded {
    using Guarded::Guarded;
    bool is_result = false;
  };
  std::map<void*, Copy> copies;  // by the original's address, which aliased buffers share
  for (const CallBuffer& buffer : buffers) {
    if (buffer.bytes == 0) continue;
    Copy& copy = copies.try_emplace(*buffer.data, buffer.name, buffer.bytes, kAlignment).first->second;
    if (!buffer.is_result) std::memcpy(copy.data(), *buffer.data, buffer.bytes);
    copy.is_result |= buffer.is_result;
  }
  for (auto& [original, copy] : copies) {
    if (!copy.is_result) copy.make_read_only();
  }

  std::vector<void*> originals;
  for (const CallBuffer& buffer : buffers) {
    originals.push_back(*buffer.data);
    if (buffer.bytes) *buffer.data = copies.at(*buffer.data).data();
  }
  call();
  for (size_t i = 0; i < buffers.size(); ++i) *buffers[i].data = originals[i];

  for (const auto& [original, copy] : copies) {
    if (!copy.is_result) continue;
    copy.require_intact();
    std::memcpy(original, copy.data(), copy.size());
  }
}

}  // namespace emulator

#include "guarded.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <sstream>
#include <stdexcept>
#include <vector>

#include "emulator/shared_memory.h"

namespace emulator {
namespace {

constexpr size_t kPage = 4096, kGuard = 16 << 20;

std::vector<const Guarded*> living;

size_t round_up(size_t n, size_t unit) { return (n + unit - 1) / unit * unit; }

}  // namespace

Guarded::Guarded(std::string name, size_t bytes, size_t alignment)
    : name_(std::move(name)), bytes_(bytes), page_bytes_(round_up(bytes, kPage)) {
  void* mapping = mmap(nullptr, page_bytes_ + 2 * kGuard, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  pages_ = static_cast<char*>(mapping) + kGuard;
  data_ = pages_ + page_bytes_ - round_up(bytes, alignment);
  mprotect(pages_, page_bytes_, PROT_READ | PROT_WRITE);
  std::memset(pages_, kPoison, page_bytes_);
  living.push_back(this);
}

Guarded::~Guarded() {
  std::erase(living, this);
  munmap(pages_ - kGuard, page_bytes_ + 2 * kGuard);
}

void Guarded::make_read_only() { mprotect(pages_, page_bytes_, PROT_READ); }

void Guarded::require_intact() const {
  for (const auto& [begin, end] : {std::pair{pages_, data_}, std::pair{data_ + bytes_, pages_ + page_bytes_}}) {
    const char* written = std::find_if(begin, end, [](unsigned char byte) { return byte != kPoison; });
    if (written != end) throw std::out_of_range("a kernel wrote to " + describe(written));
  }
}

std::string Guarded::describe(const void* address) {
  const char* byte = static_cast<const char*>(address);
  std::ostringstream text;
  for (const Guarded* near : living) {
    if (byte < near->pages_ - kGuard || byte >= near->pages_ + near->page_bytes_ + kGuard) continue;
    text << "byte " << byte - near->data_ << " of " << near->name_ << ", which has " << near->bytes_ << " bytes";
    return text.str();
  }
  text << "the address " << address;
  return text.str();
}

}  // namespace emulator

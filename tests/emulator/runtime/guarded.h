// Memory between two inaccessible regions.
#pragma once

#include <cstddef>
#include <string>

namespace emulator {

// The bytes start as poison, and end as close to the upper guard as their alignment allows. The rest of their pages is
// poison as well, so that a read there shows in the result and a write is found by require_intact().
class Guarded {
 public:
  Guarded(std::string name, size_t bytes, size_t alignment);
  Guarded(const Guarded&) = delete;
  ~Guarded();

  char* data() const { return data_; }
  size_t size() const { return bytes_; }
  void make_read_only();
  void require_intact() const;

  // Says where an address lies, in terms of the living allocation that is next to it.
  static std::string describe(const void* address);

 private:
  std::string name_;
  size_t bytes_, page_bytes_;
  char *pages_, *data_;
};

}  // namespace emulator

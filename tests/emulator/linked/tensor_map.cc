// Stands in for ffi/common/tensor_map.cc, and copies the boxes of its maps.
#include "emulator/tensor_map.h"

#include <cstring>
#include <stdexcept>

#include "emulator/shared_memory.h"
#include "emulator/threads.h"

namespace {

struct Map {
  uint16_t* data;
  int width, axis_count;
  jax_ssm::TensorAxis axes[4];
};
static_assert(sizeof(Map) <= sizeof(jax_ssm::TensorMap));

// Calls f(in shared memory, in global memory or null) for each element of a box, and returns its size in bytes.
template <typename F>
int for_each_element(const void* shared, const jax_ssm::TensorMap& opaque, std::span<const int> corner, F f) {
  using emulator::fail;
  constexpr int kRowBytes = 128, kVector = 8;
  const Map& map = reinterpret_cast<const Map&>(opaque);
  if (map.axis_count + 1 != static_cast<int>(corner.size())) fail("a box's corner and its map differ in rank");
  int rows = 1;
  for (int i = 0; i < map.axis_count; ++i) rows *= map.axes[i].box;
  if (emulator::to_shared_address(shared, rows * kRowBytes) % 1024) fail("a box is not aligned to 1024 bytes");
  for (int row = 0; row < rows; ++row) {
    int64_t offset = 0;
    bool inside = true;
    for (int i = 0, rest = row; i < map.axis_count; rest /= map.axes[i++].box) {
      const int64_t index = int64_t{corner[i + 1]} + rest % map.axes[i].box;
      inside &= index >= 0 && index < map.axes[i].size;
      offset += index * map.axes[i].stride;
    }
    uint16_t* line = static_cast<uint16_t*>(const_cast<void*>(shared)) + row * kRowBytes / 2;
    for (int column = 0; column < kRowBytes / 2; ++column) {
      const int index = corner[0] + column;
      f(line[column ^ row % 8 * kVector],
        inside && index >= 0 && index < map.width ? map.data + offset + index : nullptr);
    }
  }
  return rows * kRowBytes;
}

}  // namespace

jax_ssm::TensorMap jax_ssm::make_tensor_map(const void* data, int width, std::initializer_list<TensorAxis> axes,
                                            const Device& device) {
  TensorMap opaque = {};
  if (device.loads_only) return opaque;
  Map& map = reinterpret_cast<Map&>(opaque) = {static_cast<uint16_t*>(const_cast<void*>(data)), width};
  bool valid = data && reinterpret_cast<uintptr_t>(data) % 16 == 0 && width > 0;
  for (const TensorAxis& axis : axes) {
    valid &= axis.size > 0 && axis.stride % 8 == 0 && axis.box > 0 && axis.box <= 256;
    map.axes[map.axis_count++] = axis;
  }
  if (!valid) throw std::invalid_argument("the driver would refuse this tensor map");
  return opaque;
}

int emulator::copy_box(void* shared, const jax_ssm::TensorMap& map, std::span<const int> corner) {
  return for_each_element(shared, map, corner, [](uint16_t& x, uint16_t* global) { x = global ? *global : 0; });
}

void emulator::store_box(const void* shared, const jax_ssm::TensorMap& map, std::span<const int> corner) {
  for (const int index : corner) {
    if (index < 0) fail("a stored box has a negative corner");
  }
  for_each_element(shared, map, corner, [](uint16_t& x, uint16_t* global) {
    if (global) *global = x;
  });
}

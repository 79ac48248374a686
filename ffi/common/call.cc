#include "common/call.h"

#include <algorithm>
#include <bit>
#include <climits>
#include <functional>
#include <mutex>
#include <numeric>
#include <optional>
#include <shared_mutex>
#include <stdexcept>
#include <unordered_set>

#include "common/stream.h"
#include "xla/ffi/api/ffi.h"

namespace jax_ssm {

namespace ffi = xla::ffi;

struct Call::Frame {
  ffi::RemainingArgs operands;
  ffi::RemainingRets results;
  ffi::Dictionary attributes;

  template <typename T>
  T attribute(std::string_view name) const {
    ffi::ErrorOr<T> value = attributes.get<T>(name);
    if (value.has_error()) throw std::invalid_argument(std::string(name) + ": " + value.error().message());
    return *value;
  }

  // The attributes "operands" and "results" name the buffers in order, each name followed by a space.
  std::optional<size_t> find(std::string_view list, std::string_view name) const {
    std::string_view names = attribute<std::string_view>(list);
    for (size_t i = 0, end; (end = names.find(' ')) != names.npos; ++i, names.remove_prefix(end + 1)) {
      if (names.substr(0, end) == name) return i;
    }
    return std::nullopt;
  }
};

namespace {

DType dtype_of(ffi::DataType type) {
  switch (type) {
    case ffi::F32:
      return DType::kFloat32;
    case ffi::BF16:
      return DType::kBfloat16;
    case ffi::F16:
      return DType::kFloat16;
    case ffi::F8E4M3FN:
      return DType::kFloat8;
    case ffi::S8:
      return DType::kInt8;
    case ffi::S32:
      return DType::kInt32;
    case ffi::PRED:
      return DType::kBool;
    default:
      throw std::invalid_argument("a buffer has an element type that no kernel takes");
  }
}

Buffer buffer_of(const ffi::AnyBuffer& buffer) {
  const auto dims = buffer.dimensions();
  return {.data = buffer.element_count() ? buffer.untyped_data() : nullptr,
          .dtype = dtype_of(buffer.element_type()),
          .dims = {dims.begin(), dims.size()}};
}

// A result that aliases an operand starts as that operand. But where XLA fuses a call with the update of a slice, as
// for the outputs of a scan, it gives the result memory of its own and does not fill it.
void fill_in_place_results(const Call& call, std::string_view names) {
  for (size_t end; (end = names.find(' ')) != names.npos; names.remove_prefix(end + 1)) {
    const Buffer from = call.operand(names.substr(0, end)), to = call.result(names.substr(0, end));
    if (from.data == to.data) continue;
    check(cudaMemcpyAsync(to.data, from.data, from.size() * size_of(from.dtype), cudaMemcpyDeviceToDevice,
                          call.device.stream));
  }
}

// A hash of all that a handler may choose its kernels by.
uint64_t fingerprint(const XLA_FFI_CallFrame& frame) {
  uint64_t hash = 0;
  const auto add = [&](uint64_t word) { hash = std::rotl((hash ^ word) * 0x9e3779b97f4a7c15, 29) + 1; };
  const auto add_bytes = [&](const void* data, size_t size) {
    add(std::hash<std::string_view>()({static_cast<const char*>(data), size}));
  };
  const auto add_buffer = [&](const void* pointer) {
    const auto& buffer = *static_cast<const XLA_FFI_Buffer*>(pointer);
    add(buffer.dtype), add(reinterpret_cast<uintptr_t>(buffer.data) % 16), add(buffer.rank);
    for (int64_t axis = 0; axis < buffer.rank; ++axis) add(buffer.dims[axis]);
  };

  add(current_ordinal());
  std::for_each_n(frame.args.args, frame.args.size, add_buffer);
  std::for_each_n(frame.rets.rets, frame.rets.size, add_buffer);
  for (int64_t i = 0; i < frame.attrs.size; ++i) {
    if (frame.attrs.types[i] == XLA_FFI_AttrType_STRING) {
      const auto& text = *static_cast<const XLA_FFI_ByteSpan*>(frame.attrs.attrs[i]);
      add_bytes(text.ptr, text.len);
    } else if (frame.attrs.types[i] == XLA_FFI_AttrType_SCALAR) {
      const auto& scalar = *static_cast<const XLA_FFI_Scalar*>(frame.attrs.attrs[i]);
      add_bytes(scalar.value, ffi::ByteWidth(static_cast<ffi::DataType>(scalar.dtype)));
    }
  }
  return hash;
}

}  // namespace

int Buffer::dim(int axis) const {
  if (axis < -rank() || axis >= rank()) throw std::invalid_argument("a buffer is absent or has too few axes");
  const int64_t extent = dims[axis < 0 ? axis + rank() : axis];
  if (extent > INT_MAX) throw std::length_error("an axis is longer than 2^31 - 1");
  return static_cast<int>(extent);
}

int64_t Buffer::size() const {
  return data ? std::accumulate(dims.begin(), dims.end(), int64_t{1}, std::multiplies<>()) : 0;
}

void* Buffer::vectors() const {
  if (reinterpret_cast<uintptr_t>(data) % 16) throw std::invalid_argument("a buffer is not aligned to 16 bytes");
  return data;
}

Buffer Call::operand(std::string_view name) const {
  if (buffers_.contains(name)) return buffers_.at(name);
  const std::optional<size_t> i = frame_.find("operands", full(name));
  return i ? buffer_of(frame_.operands.get<ffi::AnyBuffer>(*i).value()) : Buffer{};
}

Buffer Call::result(std::string_view name) const {
  if (buffers_.contains(name)) return buffers_.at(name);
  const std::optional<size_t> i = frame_.find("results", full(name));
  return i ? buffer_of(*frame_.results.get<ffi::AnyBuffer>(*i).value()) : Buffer{};
}

int64_t Call::integer(std::string_view name) const { return frame_.attribute<int64_t>(full(name)); }
float Call::real(std::string_view name) const { return static_cast<float>(frame_.attribute<double>(full(name))); }
bool Call::flag(std::string_view name) const { return frame_.attribute<bool>(full(name)); }

Call Call::part(std::string prefix, Buffers buffers) const {
  Call part(frame_, device);
  part.prefix_ = std::move(prefix);
  part.buffers_ = std::move(buffers);
  return part;
}

std::map<std::string, EntryPoint>& entry_points() {
  static std::map<std::string, EntryPoint> table;
  return table;
}

struct Binding::Bound {
  std::unique_ptr<ffi::Ffi> initialize, execute;

  // XLA initializes every call again each time that its program runs, even in a CUDA graph, so a repeat must be cheap.
  std::shared_mutex mutex;
  std::unordered_set<uint64_t> initialized;  // fingerprints
};

Binding::Binding(Handler handler) : bound_(std::make_shared<Bound>()) {
  const auto load = [handler](ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes) {
    try {
      const Call::Frame frame{operands, results, attributes};
      Device device = current_device(nullptr, frame.attribute<bool>("portable"));
      device.loads_only = true;
      handler(Call(frame, device));
    } catch (const std::exception&) {
      // The call may lie in a branch that is never taken. If it does run, it meets the same error and reports it.
    }
    return ffi::Error::Success();
  };
  const auto serve = [handler](cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                               ffi::Dictionary attributes) {
    try {
      const Call::Frame frame{operands, results, attributes};
      const Call call(frame, current_device(stream, frame.attribute<bool>("portable")));
      fill_in_place_results(call, frame.attribute<std::string_view>("in_place"));
      handler(call);
      return ffi::Error::Success();
    } catch (const std::exception& error) {
      return ffi::Error::Internal(std::string("jax_ssm: ") + error.what());
    }
  };
  bound_->initialize =
      ffi::Ffi::BindInitialize().RemainingArgs().RemainingRets().Attrs().To(load, {ffi::Traits::kCmdBufferCompatible});
  bound_->execute = ffi::Ffi::Bind().Ctx<StreamContext>().RemainingArgs().RemainingRets().Attrs().To(
      serve, {ffi::Traits::kCmdBufferCompatible});
}

XLA_FFI_Error* Binding::operator()(XLA_FFI_CallFrame* frame) const {
  if (frame->stage != XLA_FFI_ExecutionStage_INITIALIZE) return bound_->execute->Call(frame);
  const uint64_t key = fingerprint(*frame);
  if (const std::shared_lock lock(bound_->mutex); bound_->initialized.contains(key)) return nullptr;
  XLA_FFI_Error* error = bound_->initialize->Call(frame);
  const std::lock_guard lock(bound_->mutex);
  if (!error) bound_->initialized.insert(key);
  return error;
}

}  // namespace jax_ssm

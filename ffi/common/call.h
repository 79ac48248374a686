// One custom call, as a handler sees it: named buffers and attributes. Only call.cc knows XLA's types.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "common/device.h"
#include "common/dtype.h"

struct XLA_FFI_CallFrame;
struct XLA_FFI_Error;

namespace jax_ssm {

// A dense, row-major array on the device. `data` is null if it is absent or has no elements.
struct Buffer {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  std::span<const int64_t> dims;

  explicit operator bool() const { return data != nullptr; }
  int rank() const { return static_cast<int>(dims.size()); }
  int dim(int axis) const;  // negative axes count from the end; throws if it does not fit in an int
  int64_t size() const;
  void* vectors() const;  // `data`, for a kernel that moves it sixteen bytes at a time; throws if it is not aligned
  Floats floats() const { return {data, dtype}; }

  template <typename T>
  T* as() const {
    return static_cast<T*>(data);
  }
};

class Call {
 public:
  struct Frame;
  Call(const Frame& frame, Device device) : device(device), frame_(frame) {}

  // An operand or result that the caller left out is an absent buffer. Scratch is a result.
  Buffer operand(std::string_view name) const;
  Buffer result(std::string_view name) const;

  // A missing attribute throws.
  int64_t integer(std::string_view name) const;
  float real(std::string_view name) const;
  bool flag(std::string_view name) const;

  // The call as one of several handlers that share it sees it: its names have `prefix`, but for those of `buffers`,
  // which are operands and results alike.
  using Buffers = std::map<std::string_view, Buffer>;
  Call part(std::string prefix, Buffers buffers) const;

  const Device device;

 private:
  std::string full(std::string_view name) const { return prefix_ + std::string(name); }

  const Frame& frame_;
  std::string prefix_;
  Buffers buffers_;
};

// A handler neither allocates nor synchronises, so XLA may record it in a CUDA graph. What it throws becomes an error.
//
// It also runs in XLA's initialize stage, before the program starts, where `launch` only loads its kernel. CUDA would
// otherwise load the kernel at its first launch, and a load can deadlock with a running NCCL kernel. So a handler must
// reach the card through `launch` alone, and choose its kernels from shapes, types, alignments and attributes.
using Handler = void (*)(const Call&);

// Serves both stages, initialize and execute.
using EntryPoint = XLA_FFI_Error* (*)(XLA_FFI_CallFrame*);

// Every handler's entry point, by name.
std::map<std::string, EntryPoint>& entry_points();

class Binding {
 public:
  explicit Binding(Handler handler);
  XLA_FFI_Error* operator()(XLA_FFI_CallFrame* frame) const;

 private:
  struct Bound;
  std::shared_ptr<Bound> bound_;
};

// At namespace scope, `const Register<forward> kForward("ssd_forward");` publishes a handler.
template <Handler handler>
struct Register {
  explicit Register(const char* name) {
    entry_points()[name] = [](XLA_FFI_CallFrame* frame) {
      static const Binding binding(handler);
      return binding(frame);
    };
  }
};

}  // namespace jax_ssm

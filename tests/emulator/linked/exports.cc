// Stands in for ffi/module.cc: lists a library's handlers for ctypes, each wrapped so that it runs on guarded buffers.
#include <array>
#include <sstream>
#include <utility>

#include "common/call.h"
#include "emulator/buffers.h"
#include "xla/ffi/api/ffi.h"

namespace {

constexpr size_t kMostHandlers = 64;

auto handler_at(size_t index) { return std::next(jax_ssm::entry_points().begin(), index); }

// Appends the buffers that the attribute "operands" or "results" names.
void list_buffers(const XLA_FFI_CallFrame& frame, bool results, std::vector<emulator::CallBuffer>& buffers) {
  std::istringstream names;
  for (int64_t i = 0; i < frame.attrs.size; ++i) {
    const auto text = [](const void* span) {
      return std::string(static_cast<const XLA_FFI_ByteSpan*>(span)->ptr,
                         static_cast<const XLA_FFI_ByteSpan*>(span)->len);
    };
    if (text(frame.attrs.names[i]) == (results ? "results" : "operands")) names.str(text(frame.attrs.attrs[i]));
  }
  for (int64_t i = 0; i < (results ? frame.rets.size : frame.args.size); ++i) {
    auto* buffer = static_cast<XLA_FFI_Buffer*>(results ? frame.rets.rets[i] : frame.args.args[i]);
    std::string name;
    names >> name;
    buffers.push_back({(results ? "the result " : "the operand ") + name, &buffer->data,
                       xla::ffi::AnyBuffer(buffer).size_bytes(), results});
  }
}

XLA_FFI_Error* serve(jax_ssm::EntryPoint entry, XLA_FFI_CallFrame* frame) {
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) return entry(frame);
  std::vector<emulator::CallBuffer> buffers;
  list_buffers(*frame, false, buffers);
  list_buffers(*frame, true, buffers);
  XLA_FFI_Error* error = nullptr;
  try {
    emulator::with_guarded_buffers(buffers, [&] {
      XLA_FFI_CallFrame initialize = *frame;  // XLA's GPU runtime has this stage, and its CPU runtime does not
      initialize.stage = XLA_FFI_ExecutionStage_INITIALIZE;
      error = entry(&initialize);
      if (!error) error = entry(frame);
    });
  } catch (const std::exception& stray) {
    if (error) return error;
    XLA_FFI_Error_Create_Args args{.struct_size = XLA_FFI_Error_Create_Args_STRUCT_SIZE,
                                   .message = stray.what(),
                                   .errc = XLA_FFI_Error_Code_INTERNAL};
    return frame->api->XLA_FFI_Error_Create(&args);
  }
  return error;
}

// XLA takes a bare function pointer, so each handler needs a function of its own.
template <size_t... kIndices>
constexpr auto make_wrappers(std::index_sequence<kIndices...>) {
  return std::array<jax_ssm::EntryPoint, sizeof...(kIndices)>{
      [](XLA_FFI_CallFrame* frame) { return serve(handler_at(kIndices)->second, frame); }...};
}

}  // namespace

#pragma GCC visibility push(default)

// Null past the last handler.
extern "C" const char* handler_name(size_t index) {
  return index < jax_ssm::entry_points().size() ? handler_at(index)->first.c_str() : nullptr;
}

extern "C" jax_ssm::EntryPoint handler_entry(size_t index) {
  return make_wrappers(std::make_index_sequence<kMostHandlers>()).at(index);
}

#pragma GCC visibility pop

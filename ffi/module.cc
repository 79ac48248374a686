// The Python extension: each handler's entry point, and the CUDA versions that decide whether they can run.
#include <nanobind/nanobind.h>

#include "common/call.h"

namespace nb = nanobind;

NB_MODULE(_kernels, module) {
  module.def("handlers", [] {
    nb::dict handlers;
    for (const auto& [name, entry] : jax_ssm::entry_points()) {
      handlers[name.c_str()] = nb::capsule(reinterpret_cast<void*>(entry));
    }
    return handlers;
  });

  // Both are 1000 * major + 10 * minor. The driver's is 0 where there is none.
  module.def("runtime_version", [] { return CUDART_VERSION; });
  module.def("driver_version", [] {
    int version = 0;
    cudaDriverGetVersion(&version);
    return version;
  });
}

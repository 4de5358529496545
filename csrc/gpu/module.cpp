#include <pybind11/pybind11.h>

#include "ops.h"

PYBIND11_MODULE(_native, module) {
  module.def("architecture", &ferrule::architecture);
  module.def("linear", &ferrule::linear);
#ifdef FERRULE_CUDA
  module.def("decode", &ferrule::decode);
  module.def("lora_down", &ferrule::lora_down);
  module.def("lora_up", &ferrule::lora_up);
  module.def("matmul", &ferrule::matmul);
  module.def("prefill", &ferrule::prefill);
  module.def("quantised_linear", &ferrule::quantised_linear);
  module.def("quantised_matmul", &ferrule::quantised_matmul);
#endif
}

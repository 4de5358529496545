ferrule_enable_language(HIP ROCM_PATH /opt/rocm)

execute_process(
  COMMAND ${CMAKE_HIP_COMPILER} --target=amdgcn-amd-amdhsa -nogpulib --print-supported-cpus
  OUTPUT_VARIABLE supported
  ERROR_VARIABLE supported)
ferrule_hip_architectures(architectures "$ENV{PYTORCH_ROCM_ARCH}" "${supported}")
if(NOT architectures)
  ferrule_go_without_native("none of the architectures is gfx90a, gfx942 or gfx950")
endif()
message(STATUS "HIP architectures: ${architectures}")

set_source_files_properties(csrc/gpu/linear.cu PROPERTIES LANGUAGE HIP)
ferrule_add_native(ferrule_rocm csrc/gpu/module.cpp csrc/gpu/linear.cu)
set_target_properties(ferrule_rocm PROPERTIES HIP_ARCHITECTURES "${architectures}")

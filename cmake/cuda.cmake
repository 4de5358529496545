ferrule_enable_language(CUDA CUDA_HOME /usr/local/cuda)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.5)  # the first with cudaGetDriverEntryPointByVersion
  ferrule_go_without_native("nvcc ${CMAKE_CUDA_COMPILER_VERSION} is older than 12.5")
endif()

execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE supported)
ferrule_cuda_architectures(architectures "$ENV{TORCH_CUDA_ARCH_LIST}" "${supported}")
if(NOT architectures)
  ferrule_go_without_native("TORCH_CUDA_ARCH_LIST names nothing from Ampere on")
endif()
message(STATUS "CUDA architectures: ${architectures}")

file(GLOB kernels CONFIGURE_DEPENDS csrc/gpu/*.cu)
ferrule_add_native(ferrule_cuda csrc/gpu/module.cpp ${kernels})
target_compile_definitions(ferrule_cuda PRIVATE FERRULE_CUDA)
target_compile_options(ferrule_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--threads=0 --ftz=true>)
set_target_properties(ferrule_cuda PROPERTIES
  CUDA_ARCHITECTURES "${architectures}"
  CUDA_RUNTIME_LIBRARY Static)

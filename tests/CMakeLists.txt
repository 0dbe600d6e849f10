pkg_check_modules(CRITERION REQUIRED IMPORTED_TARGET criterion)
pkg_check_modules(OPEN_MPI REQUIRED ompi-c)

option(FUSE8_SIMULATOR "Build the simulated device; without it, link simulator/ of another build into this one" ON)

# The tests spend their time in the library, so they compile sooner than they would gain from optimisation.
add_compile_options(-O0)

add_executable(collectives programs/collectives.c)
target_link_libraries(collectives PRIVATE no_compiler_objects runtime_objects ${SIMD_PARTS} fuse8_dependencies)

# Only compiled here. scripts/fuzz links it with libFuzzer.
add_library(fuzz_entry OBJECT programs/fuzz.c)
# Likewise. scripts/test-arm builds and runs it.
add_library(gemm_kernels_entry OBJECT programs/gemm_kernels.c)

# The tests link the objects themselves, so that they can reach what the libraries hide.
file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *.c)
list(FILTER test_sources EXCLUDE REGEX "/tests/(simulator|emulation|runtime/cuda|codegen/cuda|programs)/")
add_library(test_objects OBJECT ${test_sources})
target_link_libraries(test_objects PUBLIC fuse8_dependencies PkgConfig::CRITERION)
set_source_files_properties(fuzz/tokens.c PROPERTIES INCLUDE_DIRECTORIES "${PROJECT_SOURCE_DIR}/api") # as cli/ has it
# See faults/disk.c.
target_link_options(test_objects INTERFACE LINKER:--wrap=openat,--wrap=write,--wrap=fsync,--wrap=mkdir,--wrap=mkdirat,--wrap=renameat,--wrap=linkat)
# See faults/heap.h.
target_link_options(test_objects INTERFACE LINKER:--wrap=json_tokener_parse_ex,--wrap=json_object_object_add)
if(FUSE8_SANITIZE)
  target_link_options(test_objects INTERFACE LINKER:--wrap=malloc,--wrap=calloc,--wrap=realloc)
endif()
target_compile_definitions(test_objects PRIVATE BACK_END="cpu" SOURCE_DIR="${PROJECT_SOURCE_DIR}" BUILD_DIR="${PROJECT_BINARY_DIR}")
add_executable(fuse8_tests)
target_link_libraries(fuse8_tests PRIVATE test_objects data_readers ${all_parts})
add_dependencies(fuse8_tests fuse8 fuse8_shared fuse8_static fuse8_runtime serve batching parallel collectives)

# The same tests, with the instructions that AVX2 lacks emulated: see emulation/immintrin.h.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT FUSE8_FUZZ)
  set(emulated_parts ${all_parts})
  foreach(part IN LISTS SIMD_PARTS)
    if(part MATCHES "avx512|vnni")
      add_library(emulated_${part} OBJECT $<TARGET_PROPERTY:${part},SOURCES>)
      target_compile_definitions(emulated_${part} PRIVATE SIMD_FOR_TESTS $<TARGET_PROPERTY:${part},COMPILE_DEFINITIONS>)
      target_compile_options(emulated_${part} PRIVATE -O1 -Wno-psabi -mavx2 -mfma -mf16c -fwrapv) # as the instructions wrap
      target_include_directories(emulated_${part} PRIVATE emulation)
      list(TRANSFORM emulated_parts REPLACE "^${part}$" emulated_${part})
    endif()
  endforeach()
  add_executable(fuse8_emulated_tests emulation/cpu_traits.c)
  target_link_libraries(fuse8_emulated_tests PRIVATE test_objects data_readers ${emulated_parts})
  target_link_options(fuse8_emulated_tests PRIVATE LINKER:--wrap=cpu_traits)
endif()

# The simulated device needs the toolkit's headers and libraries, and no GPU.
find_package(CUDAToolkit 12.9 QUIET)
if(CUDAToolkit_FOUND AND CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  enable_language(CXX)
  find_path(FUSE8_NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
  find_path(FUSE8_CUDNN_INCLUDE_DIR cudnn_graph.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
  if(FUSE8_SIMULATOR)
    add_subdirectory(simulator)
  else()
    add_custom_target(fuse8_simulator)
  endif()

  file(GLOB cuda_test_sources CONFIGURE_DEPENDS codegen/cuda/*.c conformance/*.c runtime/cuda/*.c random/*.c support/*.c)
  add_executable(fuse8_cuda_tests ${cuda_test_sources})
  if(FUSE8_NCCL_INCLUDE_DIR)
    target_include_directories(fuse8_cuda_tests SYSTEM PRIVATE "${FUSE8_NCCL_INCLUDE_DIR}")
    target_compile_definitions(fuse8_cuda_tests PRIVATE NCCL_INCLUDE_DIR="${FUSE8_NCCL_INCLUDE_DIR}")
  endif()
  if(FUSE8_CUDNN_INCLUDE_DIR)
    target_include_directories(fuse8_cuda_tests SYSTEM PRIVATE "${FUSE8_CUDNN_INCLUDE_DIR}")
    target_compile_definitions(fuse8_cuda_tests PRIVATE CUDNN_INCLUDE_DIR="${FUSE8_CUDNN_INCLUDE_DIR}")
  endif()
  target_include_directories(fuse8_cuda_tests SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  target_link_libraries(fuse8_cuda_tests PRIVATE ${all_parts} fuse8_dependencies PkgConfig::CRITERION)
  target_link_options(fuse8_cuda_tests PRIVATE LINKER:--wrap=library_find) # see runtime/cuda/calls.c
  list(GET CUDAToolkit_INCLUDE_DIRS 0 cuda_include_dir)
  target_compile_definitions(fuse8_cuda_tests PRIVATE SOURCE_DIR="${PROJECT_SOURCE_DIR}" BUILD_DIR="${PROJECT_BINARY_DIR}"
    BACK_END="cuda" CUDA_INCLUDE_DIR="${cuda_include_dir}" NVCC="${CUDAToolkit_NVCC_EXECUTABLE}")
  add_dependencies(fuse8_cuda_tests fuse8 fuse8_simulator)
endif()

cmake_minimum_required(VERSION 3.19)
file(STRINGS api/fuse8.h version_line REGEX "define F8_VERSION")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(fuse8 VERSION ${version} LANGUAGES C)

option(FUSE8_TESTS "Build the tests, which need Criterion" OFF)
option(FUSE8_WERROR "Make warnings errors" OFF)
option(FUSE8_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(FUSE8_FUZZ "Build fuse8_fuzz, which needs Clang's libFuzzer; see scripts/fuzz" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE RelWithDebInfo CACHE STRING "" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# A compiler must never fuse a multiply and an add by itself: results are the same bits however they are computed.
add_compile_options(-ffp-contract=off -fno-math-errno)
add_compile_options(-Wall -Wextra -Wshadow $<$<COMPILE_LANGUAGE:C>:-Wstrict-prototypes> -Wvla -Wno-missing-field-initializers)
add_compile_definitions(_DEFAULT_SOURCE)
include_directories("${PROJECT_SOURCE_DIR}")
if(FUSE8_WERROR)
  add_compile_options(-Werror)
endif()
if(FUSE8_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer -UNDEBUG)
  add_link_options(-fsanitize=address,undefined)
endif()

if(FUSE8_FUZZ)
  # Clang 14 does not define the macro by which the arena learns of AddressSanitizer.
  add_compile_options(-fsanitize=fuzzer-no-link -D__SANITIZE_ADDRESS__=1)
  # Unlike GCC, it would stop at the end of each empty list, which is a null pointer plus 0.
  add_compile_options(-fno-sanitize=pointer-overflow)
endif()

find_package(BISON 3.7 REQUIRED)
find_package(FLEX 2.6 REQUIRED)
find_package(OpenMP REQUIRED)
find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(JSON_C REQUIRED IMPORTED_TARGET GLOBAL json-c>=0.15)
include(cmake/libraries.cmake)

add_library(fuse8_dependencies INTERFACE)
target_link_libraries(fuse8_dependencies INTERFACE OpenMP::OpenMP_C PkgConfig::JSON_C Threads::Threads m ${CMAKE_DL_LIBS})

set(generated "${CMAKE_CURRENT_BINARY_DIR}/generated")
file(MAKE_DIRECTORY "${generated}")

# Makes ${generated}/NAME.c by a script of cmake/, from the files in and below a folder that match a pattern.
function(generate_from_folder name script folder pattern)
  set(folder "${PROJECT_SOURCE_DIR}/${folder}")
  file(GLOB_RECURSE files CONFIGURE_DEPENDS RELATIVE "${folder}" "${folder}/${pattern}")
  list(JOIN files "," joined)
  list(TRANSFORM files PREPEND "${folder}/")
  add_custom_command(
    OUTPUT "${generated}/${name}.c"
    COMMAND "${CMAKE_COMMAND}" "-DFOLDER=${folder}" "-DFILES=${joined}" "-DOUTPUT=${generated}/${name}.c" -DNAME=${name}
            -P "${PROJECT_SOURCE_DIR}/cmake/${script}"
    DEPENDS ${files} cmake/${script} VERBATIM)
endfunction()

# ---- The runtime

generate_from_folder(namings namings.cmake hf/families *.jsonc)

# runtime/simd/kernel_sets.c puts these together.
add_simd_kernels("kernels;gemm_fp32" portable 4)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -DSIMD_X86 -mavx2 -mfma -mf16c)
  set(avx512 -DSIMD_X86 -mavx512f -mavx512bw -mfma)
  add_simd_kernels("kernels;gemm_fp32" avx2 8 ${avx2})
  add_simd_kernels("kernels;gemm_fp32" avx512 16 ${avx512})
  add_simd_kernels("kernels;gemm_fp32" lanes16 16 -mavx2 -mfma)
  add_simd_kernels("gemm_int16;gemm_int8" avx2 8 -DLANES_OF_INT16 ${avx2})
  add_simd_kernels("gemm_int16;gemm_int8" avx_vnni 8 -DLANES_OF_INT16 -DSIMD_VNNI ${avx2} -mavxvnni)
  add_simd_kernels("gemm_int16;gemm_int8" avx512_vnni 16 -DLANES_OF_INT16 ${avx512} -mavx512vnni)
  add_simd_kernels(gemm_bf16 avx512 16 -DLANES_OF_BF16 ${avx512} -mavx512bf16)
else()
  add_simd_kernels("kernels;gemm_fp32" lanes16 16)
endif()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_simd_kernels(gemm_bf16 neon 4 -DLANES_OF_BF16 -march=armv8.2-a+bf16)
endif()

file(GLOB_RECURSE runtime_sources CONFIGURE_DEPENDS base/*.c plan/*.c runtime/*.c engine/*.c hf/load/*.c)
file(GLOB runtime_top_sources CONFIGURE_DEPENDS report/*.c api/*.c) # their subfolders need the compiler
list(APPEND runtime_sources ${runtime_top_sources} "${generated}/namings.c")
list(FILTER runtime_sources EXCLUDE REGEX "/(runtime/simd/(kernels|gemm_[a-z0-9]+)|api/no_compiler)\\.c$")
add_library(runtime_objects OBJECT ${runtime_sources})
target_link_libraries(runtime_objects PRIVATE fuse8_dependencies)
add_library(no_compiler_objects OBJECT api/no_compiler.c)

# ---- The compiler

bison_target(parser frontend/parser.y "${generated}/parser.c" DEFINES_FILE "${generated}/parser.h" COMPILE_FLAGS -Wall)
flex_target(scanner frontend/scanner.l "${generated}/scanner.c")
add_flex_bison_dependency(scanner parser)
set_source_files_properties(${BISON_parser_OUTPUT_SOURCE} ${FLEX_scanner_OUTPUTS} PROPERTIES
  COMPILE_OPTIONS "-Wno-unused-parameter;-Wno-unused-function;-Wno-unused-but-set-variable")

generate_from_folder(bundled_spec embed_folder.cmake frontend/models *.f8)
generate_from_folder(bundled_mapping embed_folder.cmake hf/families *.jsonc)
set(embedded_sources "${generated}/bundled_spec.c" "${generated}/bundled_mapping.c")
file(GLOB texts CONFIGURE_DEPENDS codegen/cuda/kernels/*.cuh report/picture/page.css report/picture/page.js)
foreach(text IN LISTS texts)
  get_filename_component(name "${text}" NAME)
  string(MAKE_C_IDENTIFIER "embedded_${name}" symbol)
  add_custom_command(
    OUTPUT "${generated}/${symbol}.c"
    COMMAND "${CMAKE_COMMAND}" "-DINPUT=${text}" "-DOUTPUT=${generated}/${symbol}.c" -DNAME=${symbol}
            -P "${PROJECT_SOURCE_DIR}/cmake/embed.cmake"
    DEPENDS "${text}" cmake/embed.cmake VERBATIM)
  list(APPEND embedded_sources "${generated}/${symbol}.c")
endforeach()

file(GLOB_RECURSE compiler_sources CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}" ir/*.c frontend/*.c passes/*.c
  codegen/*.c compiler/*.c hf/*.c report/picture/*.c audit/*.c check/*.c api/compile/*.c)
list(FILTER compiler_sources EXCLUDE REGEX "^hf/load/")
add_library(compiler_objects OBJECT ${compiler_sources} ${BISON_parser_OUTPUTS} ${FLEX_scanner_OUTPUTS}
  ${embedded_sources})
target_link_libraries(compiler_objects PRIVATE fuse8_dependencies)

# ---- Libraries and programs

set(all_parts compiler_objects runtime_objects ${SIMD_PARTS})
add_sealed_library(fuse8_static fuse8 ${all_parts})
add_sealed_library(fuse8_runtime fuse8_runtime no_compiler_objects runtime_objects ${SIMD_PARTS})

add_library(fuse8_shared SHARED)
target_link_libraries(fuse8_shared PRIVATE ${all_parts} fuse8_dependencies)
target_include_directories(fuse8_shared INTERFACE "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/api>")
set_target_properties(fuse8_shared PROPERTIES OUTPUT_NAME fuse8 VERSION ${PROJECT_VERSION} SOVERSION 0)

file(GLOB cli_sources CONFIGURE_DEPENDS cli/*.c)
add_executable(fuse8 ${cli_sources})
target_link_libraries(fuse8 PRIVATE fuse8_static PkgConfig::JSON_C m)

include(cmake/install.cmake)

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
add_subdirectory(examples)
unset(CMAKE_RUNTIME_OUTPUT_DIRECTORY)

# The command's readers of training data, for tests/fuzz/tokens.c.
add_library(data_readers OBJECT EXCLUDE_FROM_ALL cli/dataset.c cli/example_file.c cli/packing.c cli/token_file.c)
target_include_directories(data_readers PUBLIC api)

if(FUSE8_FUZZ)
  file(GLOB fuzz_sources CONFIGURE_DEPENDS tests/fuzz/*.c)
  list(FILTER fuzz_sources EXCLUDE REGEX "_test\\.c$")
  add_executable(fuse8_fuzz tests/programs/fuzz.c ${fuzz_sources})
  target_link_libraries(fuse8_fuzz PRIVATE ${all_parts} data_readers fuse8_dependencies -fsanitize=fuzzer)
endif()

if(FUSE8_TESTS)
  add_subdirectory(tests)
endif()

# The examples build in fuse8's own tree, or by themselves against an installed copy:
#   cmake -S examples -B build-examples -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 3.18)
project(fuse8_examples LANGUAGES C)

if(NOT TARGET fuse8::fuse8)
  find_package(fuse8 0.1 REQUIRED COMPONENTS static)
endif()

add_executable(serve serve.c)
target_link_libraries(serve PRIVATE fuse8::runtime)
add_executable(batching batching.c)
target_link_libraries(batching PRIVATE fuse8::fuse8)
add_executable(train train.c)
target_link_libraries(train PRIVATE fuse8::fuse8 m)
add_executable(finetune finetune.c)
target_link_libraries(finetune PRIVATE fuse8::fuse8)

# Only this example is linked with MPI. The library opens it at run time.
find_package(PkgConfig REQUIRED)
pkg_check_modules(OPEN_MPI QUIET IMPORTED_TARGET ompi-c)
if(OPEN_MPI_FOUND)
  add_executable(parallel parallel.c)
  target_link_libraries(parallel PRIVATE fuse8::static PkgConfig::OPEN_MPI)
endif()

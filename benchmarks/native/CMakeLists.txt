# libik.so, from the checkout of github.com/ikawrakow/ik_llama.cpp that IK names.
cmake_minimum_required(VERSION 3.14)
project(ik_peer C CXX)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_BUILD_TYPE Release)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(BUILD_SHARED_LIBS OFF CACHE BOOL "")
set(GGML_IQK_FLASH_ATTENTION OFF CACHE BOOL "")
add_compile_options(-w)
add_subdirectory(${IK}/ggml ggml)

add_library(ik SHARED ik.cpp)
target_include_directories(ik PRIVATE ${IK}/ggml/src)
target_link_libraries(ik PRIVATE ggml)
# The other ggml in the process has the same names.
target_link_options(ik PRIVATE -Wl,-Bsymbolic)

# A project with the habits of real ones.
cmake_minimum_required(VERSION 3.24)
project(cmake_ext LANGUAGES CXX)

option(WITH_CUDA "Off unless the user knows" OFF)
set(LIBRARIES "" CACHE STRING "More to link")

find_program(CCACHE ccache)
set(CMAKE_CUDA_COMPILER_LAUNCHER ${CCACHE})

find_package(OpenMP REQUIRED)
add_library(host MODULE host.cpp)
target_link_libraries(host PRIVATE OpenMP::OpenMP_CXX ${LIBRARIES})
install(TARGETS host DESTINATION cmake_ext)

if(WITH_TORCH)
  enable_language(CUDA)
  set(PACKAGE Torch)  # By a variable, so that it is a torch project only if the user says so.
  find_package(${PACKAGE} REQUIRED)
  add_library(stream MODULE stream.cu)
  target_link_libraries(stream PRIVATE ${TORCH_LIBRARIES})
  install(TARGETS stream DESTINATION cmake_ext)
endif()

if(WITH_CUDA)
  set(CMAKE_CUDA_ARCHITECTURES native)
  enable_language(CUDA)
  find_package(CUDAToolkit REQUIRED)
  add_library(device MODULE device.cu)
  target_link_libraries(device PRIVATE CUDA::cublas)
  add_library(fixed MODULE device.cu)
  set_target_properties(fixed PROPERTIES CUDA_ARCHITECTURES "75;80")
  target_link_libraries(fixed PRIVATE CUDA::cublas)
  install(TARGETS device fixed DESTINATION cmake_ext)
endif()

# CMake reads this first. For the architecture `native` it asks the driver, and stops if there is
# no GPU. The answer is to be the GPUs that were asked for, whenever CMake finds out its own.
include_guard(GLOBAL)

function(_llmkern_answer_native variable access)
  if(access STREQUAL "MODIFIED_ACCESS")
    set(${variable} "$ENV{CUDAARCHS}" PARENT_SCOPE)
  endif()
endfunction()

variable_watch(CMAKE_CUDA_ARCHITECTURES_NATIVE _llmkern_answer_native)

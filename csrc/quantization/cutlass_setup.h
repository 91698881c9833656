// Include this before any of CUTLASS's TMA kernels.
#pragma once

#include <cuda.h>

#include "llmkern/call.h"

// Lets a kernel start while the one before it ends.
#define CUTLASS_ENABLE_GDC_FOR_SM100

// CUTLASS then calls the two driver functions below by name, and gets these definitions. Left to
// itself it would link to libcuda, look a function up on every call, and answer a failure by
// printing it and launching anyway.
#define CUTLASS_ENABLE_DIRECT_CUDA_DRIVER_CALL

extern "C" inline CUresult cuDriverGetVersion(int* version) {
  static const auto ask = reinterpret_cast<decltype(&cuDriverGetVersion)>(
      llmkern::driver_function("cuDriverGetVersion"));
  return ask(version);
}

extern "C" inline CUresult cuTensorMapEncodeTiled(
    CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
    const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
    const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
    CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      llmkern::driver_function("cuTensorMapEncodeTiled"));
  const CUresult result = encode(map, type, rank, address, sizes, strides, box, steps, interleave,
                                 swizzle, promotion, fill);
  if (result != CUDA_SUCCESS) {
    llmkern::fail(
        "the driver refused (error %d) a TMA map of %lu rows of %lu bytes, %lu apart, at %p",
        result, sizes[1], sizes[0], strides[0], address);
  }
  return result;
}

// What the common sources know about the driver. Ops get `driver_function` from llmkern/call.h.
#pragma once

#include <cuda.h>

#include "llmkern/call.h"

// The driver's function of that name, with its type. Each use looks it up once.
#define LLMKERN_DRIVER(name)                                                                \
  [] {                                                                                      \
    static const auto function = reinterpret_cast<decltype(&name)>(driver_function(#name)); \
    return function;                                                                        \
  }()

namespace llmkern {

// From CUDA 12.3, a graph can hold overlapped launches, and kernels can be loaded during capture.
bool driver_predates_12_3();

}  // namespace llmkern

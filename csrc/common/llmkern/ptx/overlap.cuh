// Programmatic dependent launch: the device's half of Launch::overlap_previous. Before sm90,
// kernels never overlap, and there is no waiting.
#pragma once

#include <cuda_runtime.h>

namespace llmkern {

// Returns once the stream's previous kernel has ended and its writes are visible.
__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Brings a line into L2. That is safe before the wait, since every write goes through L2 too.
__device__ __forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Once every block has called this or ended, a kernel that overlaps this one may start.
__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace llmkern

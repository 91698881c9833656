#include "llmkern/call.h"

#include <mutex>

#include "driver.h"

namespace llmkern {
namespace {

// The attribute belongs to one kernel on one device. It only ever grows, so that no thread lowers
// it under another's launch.
void grant_shared_memory(const void* kernel, int bytes, std::atomic<int>& granted) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (bytes <= granted) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
        "granting shared memory");
  granted = bytes;
}

bool can_overlap(const Device& device, cudaStream_t stream) {
  if (device.sm < 90) return false;
  if (!driver_predates_12_3()) return true;
  cudaStreamCaptureStatus capture;
  check(cudaStreamIsCapturing(stream, &capture), "asking whether the stream is being captured");
  return capture == cudaStreamCaptureStatusNone;
}

}  // namespace

void Call::enqueue(const void* kernel, const Launch& shape, std::atomic<int>& shared_granted,
                   void** arguments) const {
  if (shape.grid.x == 0 || shape.grid.y == 0 || shape.grid.z == 0) return;
  if (shape.shared_bytes > device.shared_bytes) {
    fail("the kernel needs %d bytes of shared memory, and cuda:%d (sm%d) has %d",
         shape.shared_bytes, device.index, device.sm, device.shared_bytes);
  }
  if (shape.shared_bytes > shared_granted) {
    grant_shared_memory(kernel, shape.shared_bytes, shared_granted);
  }

  cudaLaunchAttribute attributes[2] = {};
  cudaLaunchConfig_t config = {shape.grid, shape.block, static_cast<size_t>(shape.shared_bytes),
                               stream,     attributes,  0};
  if (shape.cluster.x * shape.cluster.y * shape.cluster.z > 1) {
    cudaLaunchAttribute& cluster = attributes[config.numAttrs++];
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {shape.cluster.x, shape.cluster.y, shape.cluster.z};
  }
  if (shape.overlap_previous && can_overlap(device, stream)) {
    cudaLaunchAttribute& overlap = attributes[config.numAttrs++];
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
  }
  check(cudaLaunchKernelExC(&config, kernel, arguments), "launching a kernel");
}

}  // namespace llmkern

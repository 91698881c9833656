// The functions that a variant exports. None throws, allocates device memory or synchronises.
#include <cstdarg>
#include <cstdio>
#include <exception>
#include <mutex>

#include "driver.h"
#include "llmkern/op.h"

extern "C" llmkern::Op __start_llmkern_ops[], __stop_llmkern_ops[];

namespace llmkern {
namespace {

enum Status : int64_t { kBadArgument = -1, kFailed = -2 };

thread_local char message[1024];

const Device& describe(int index) {
  static Device devices[kMaxDevices];
  static std::atomic<bool> known[kMaxDevices];
  static std::mutex mutex;
  if (known[index]) return devices[index];

  const auto ask = [index](cudaDeviceAttr attribute) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, attribute, index), "describing the GPU");
    return value;
  };
  const std::lock_guard lock(mutex);
  if (!known[index]) {
    devices[index] = {
        index, ask(cudaDevAttrComputeCapabilityMajor) * 10 + ask(cudaDevAttrComputeCapabilityMinor),
        ask(cudaDevAttrMultiProcessorCount), ask(cudaDevAttrMaxSharedMemoryPerBlockOptin),
        ask(cudaDevAttrL2CacheSize)};
    known[index] = true;
  }
  return devices[index];
}

// Binds a device to this thread for a while. What it puts back is the previous context, not the
// previous device: a new thread's device is 0, and selecting that would create a context there.
class DeviceBinding {
 public:
  explicit DeviceBinding(int index) {
    LLMKERN_DRIVER(cuCtxGetCurrent)(&previous_);
    check(cudaSetDevice(index), "selecting the GPU");
  }
  ~DeviceBinding() { set_context_(previous_); }

 private:
  decltype(&cuCtxSetCurrent) const set_context_ = LLMKERN_DRIVER(cuCtxSetCurrent);
  CUcontext previous_ = nullptr;
};

// A kernel is loaded at its first launch, which may fall in a graph's capture. Drivers before CUDA
// 12.3 may forbid that, and the relaxed mode is how a thread lifts capture's bans. It is safe here,
// as a graph need not repeat the loading.
class RelaxedCapture {
 public:
  RelaxedCapture() {
    if (exchange_) exchange_(&mode_);
  }
  ~RelaxedCapture() {
    if (exchange_) exchange_(&mode_);
  }

 private:
  decltype(&cuThreadExchangeStreamCaptureMode) const exchange_ =
      driver_predates_12_3() ? LLMKERN_DRIVER(cuThreadExchangeStreamCaptureMode) : nullptr;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

int64_t run(const int64_t* packet, void* scratch, int64_t scratch_bytes) {
  const Op& op = __start_llmkern_ops[packet[0]];
  const int device = static_cast<int>(packet[1]);
  if (device < 0 || device >= kMaxDevices) reject("there is no device %d", device);

  const RelaxedCapture relaxed;
  const DeviceBinding binding(device);
  Call call(describe(device), reinterpret_cast<cudaStream_t>(packet[2]), scratch, scratch_bytes);
  Arguments arguments(packet + 4, static_cast<int>(packet[3]));
  op.run(call, arguments);
  // A launch with <<<>>> has no other way to say that it was refused.
  check(cudaGetLastError(), "a launch or another CUDA call of the op");
  if (scratch && call.scratch_wanted()) fail("asked for scratch memory twice");
  return call.scratch_wanted();
}

}  // namespace

void reject(const char* format, ...) {
  va_list values;
  va_start(values, format);
  std::vsnprintf(message, sizeof message, format, values);
  va_end(values);
  throw kBadArgument;
}

void fail(const char* format, ...) {
  va_list values;
  va_start(values, format);
  std::vsnprintf(message, sizeof message, format, values);
  va_end(values);
  throw kFailed;
}

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  fail("%s failed: %s (%s)", doing, cudaGetErrorString(status), cudaGetErrorName(status));
}

}  // namespace llmkern

#pragma GCC visibility push(default)
extern "C" {

// The version of the calling convention. It goes up when a packet's layout, a dtype's number or the
// meaning of a result changes, together with CONVENTION in runtime/library.py.
int llmkern_convention() { return 1; }

// Null past the last op.
const char* llmkern_op_name(int index) {
  return index < __stop_llmkern_ops - __start_llmkern_ops ? __start_llmkern_ops[index].name
                                                          : nullptr;
}

// Returns 0 once the op is enqueued, the scratch bytes to call again with, or a negative Status.
int64_t llmkern_call(const int64_t* packet, void* scratch, int64_t scratch_bytes) {
  using namespace llmkern;
  Status status = kFailed;
  try {
    return run(packet, scratch, scratch_bytes);
  } catch (Status thrown) {
    status = thrown;
  } catch (const std::exception& error) {
    std::snprintf(message, sizeof message, "%s", error.what());
  } catch (...) {
    std::snprintf(message, sizeof message, "threw an exception of an unknown type");
  }
  // Left in place, the error would be blamed on the next call.
  cudaGetLastError();
  return status;
}

// Why this thread's last call failed.
const char* llmkern_message() { return llmkern::message; }
}
#pragma GCC visibility pop

// Finding the driver's functions, and mending what some drivers get wrong.
#include "driver.h"

#include <dlfcn.h>

#include <cstring>
#include <iterator>

namespace llmkern {
namespace {

// cudaGetDriverEntryPoint would ask for this toolkit's version of a function, which an older driver
// refuses, and toolkits before 12.5 have no way to ask for another. So this asks the driver itself.
void* look_up(const char* name) {
  static const auto get_address = [] {
    void* library = dlopen("libcuda.so.1", RTLD_NOW);
    void* function = library ? dlsym(library, "cuGetProcAddress_v2") : nullptr;
    if (function == nullptr) fail("loading a driver for CUDA 12 or later failed: %s", dlerror());
    return reinterpret_cast<decltype(&cuGetProcAddress_v2)>(function);
  }();
  void* function = nullptr;
  const CUresult status = get_address(name, &function, 12000, CU_GET_PROC_ADDRESS_DEFAULT, nullptr);
  if (function == nullptr) fail("the driver has no %s (error %d)", name, status);
  return function;
}

// From a tensor's first byte to its last. It is a double because a map may span more than 2^64.
double spanned_bytes(CUtensorMapDataType type, cuuint32_t rank, const cuuint64_t* sizes,
                     const cuuint64_t* strides) {
  // By CUtensorMapDataType. The later types have 4 or 6 bits.
  static constexpr double kElementBytes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};
  double bytes = sizes[0] * (type < std::size(kElementBytes) ? kElementBytes[type] : 0.5);
  for (cuuint32_t axis = 1; axis < rank; ++axis) bytes += (sizes[axis] - 1.0) * strides[axis - 1];
  return bytes;
}

bool on_blackwell() {
  int device = 0, major = 0;
  check(cudaGetDevice(&device), "asking for the current GPU");
  check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device),
        "describing the GPU");
  return major >= 10 && major <= 12;
}

// On Blackwell, bit 85 of a tensor map lets TMA assume 128 KiB of memory from the tensor's start.
// Drivers up to those for CUDA 13.3 also set it for smaller tensors that are not dense, which then
// fault now and then. The release notes of driver 595.71.05 say to clear it. CUTLASS and Triton do
// so only up to CUDA 13.1. A right driver leaves the bit clear, so its version is not asked.
template <const char* kName, class... Rest>
CUresult encode_mended(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                       const cuuint64_t* sizes, const cuuint64_t* strides, Rest... rest) {
  static const auto encode =
      reinterpret_cast<decltype(&encode_mended<kName, Rest...>)>(look_up(kName));
  const CUresult status = encode(map, type, rank, address, sizes, strides, rest...);
  constexpr cuuint64_t kBit85 = cuuint64_t{1} << 21;
  if (status == CUDA_SUCCESS && (map->opaque[1] & kBit85) &&
      spanned_bytes(type, rank, sizes, strides) < 128 * 1024 && on_blackwell()) {
    map->opaque[1] &= ~kBit85;
  }
  return status;
}

template <const char* kName, class Encoder>
void* mended() {
  const Encoder encoder = encode_mended<kName>;
  return reinterpret_cast<void*>(encoder);
}

constexpr char kTiled[] = "cuTensorMapEncodeTiled", kIm2col[] = "cuTensorMapEncodeIm2col";

}  // namespace

void* driver_function(const char* name) {
  if (!std::strcmp(name, kTiled)) return mended<kTiled, decltype(&cuTensorMapEncodeTiled)>();
  if (!std::strcmp(name, kIm2col)) return mended<kIm2col, decltype(&cuTensorMapEncodeIm2col)>();
  return look_up(name);
}

bool driver_predates_12_3() {
  static const bool predates = [] {
    int version = 0;
    check(cudaDriverGetVersion(&version), "asking for the driver's version");
    return version < 12030;
  }();
  return predates;
}

}  // namespace llmkern

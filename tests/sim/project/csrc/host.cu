// Host code that uses the runtime API directly, as libraries do.
#include <cuda.h>
#include <dlfcn.h>

#include "llmkern/op.h"

using llmkern::Call;
using llmkern::check;
using llmkern::Tensor;

__global__ void number_blocks(int* out) {
  extern __shared__ int staged[];
  if (threadIdx.x == 0) {
    staged[0] = blockIdx.y * gridDim.x + blockIdx.x;
    out[staged[0]] = staged[0];
  }
}

void launch(Call& call, Tensor out, unsigned columns, unsigned rows, unsigned threads,
            int shared_bytes, bool opt_in) {
  if (opt_in) {
    check(cudaFuncSetAttribute(number_blocks, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               shared_bytes),
          "opting in");
  }
  number_blocks<<<{columns, rows}, threads, shared_bytes, call.stream>>>(out.as<int>());
}
LLMKERN_OP(launch);

void describe(Call& call, Tensor out) {
  const int facts[] = {call.device.sm, LLMKERN_SM, call.device.multiprocessors,
                       call.device.shared_bytes, CUDART_VERSION};
  check(cudaMemcpyAsync(out.data, facts, sizeof facts, cudaMemcpyHostToDevice), "copying");
}
LLMKERN_OP(describe);

void zero(Call& call, Tensor out, int64_t bytes) { call.zero(out.data, bytes); }
LLMKERN_OP(zero);

__global__ void store_one(int* out, bool waits) {
#if __CUDA_ARCH__ >= 900
  if (waits) asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  *out = 1;
}

void overlap(Call& call, Tensor out, bool waits) {
  call.launch<store_one>({1, 1, 0, {1, 1, 1}, true}, out.as<int>(), waits);
}
LLMKERN_OP(overlap);

void synchronise(Call& call, Tensor) { check(cudaStreamSynchronize(call.stream), "waiting"); }
LLMKERN_OP(synchronise);

void through_allocation(Call& call, Tensor out) {
  int* own;
  check(cudaMalloc(&own, sizeof *own), "allocating");
  store_one<<<1, 1, 0, call.stream>>>(own, false);
  check(cudaMemcpyAsync(out.data, own, sizeof *own, cudaMemcpyDeviceToDevice), "copying");
  check(cudaFree(own), "freeing");
}
LLMKERN_OP(through_allocation);

// What CUTLASS does when left to itself.
#if CUDART_VERSION < 13000
void look_up_unversioned(Call&, Tensor) {
  void* function;
  check(cudaGetDriverEntryPoint("cuCtxGetCurrent", &function, cudaEnableDefault), "looking up");
}
LLMKERN_OP(look_up_unversioned);
#endif

void overlap_on_any_driver(Call& call, Tensor out) {
  cudaLaunchAttribute attribute = {cudaLaunchAttributeProgrammaticStreamSerialization};
  attribute.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {1, 1, 0, call.stream, &attribute, 1};
  check(cudaLaunchKernelEx(&config, store_one, out.as<int>(), true), "launching");
}
LLMKERN_OP(overlap_on_any_driver);

// The bytes of `out` get the map. Unless `mended`, it is as the driver made it.
void encode_map(Call&, Tensor matrix, unsigned box_columns, int swizzle, Tensor out, bool mended) {
  void* function = llmkern::driver_function("cuTensorMapEncodeTiled");
  if (!mended) function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuTensorMapEncodeTiled");
  const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  const cuuint64_t shape[] = {cuuint64_t(matrix.size(1)), cuuint64_t(matrix.size(0))};
  const cuuint64_t pitch = matrix.stride(0);
  const cuuint32_t box[] = {box_columns, 8}, steps[] = {1, 1};
  alignas(64) CUtensorMap map;
  const CUresult result =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 2, matrix.data, shape, &pitch, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, static_cast<CUtensorMapSwizzle>(swizzle),
             CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  check(static_cast<cudaError_t>(result), "encoding");
  if (out) check(cudaMemcpyAsync(out.data, &map, sizeof map, cudaMemcpyHostToDevice), "copying");
}
LLMKERN_OP(encode_map);

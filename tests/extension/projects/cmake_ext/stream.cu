#include <c10/cuda/CUDAStream.h>

__global__ void clear(float* x) { x[threadIdx.x] = 0; }

extern "C" void launch(float* x) { clear<<<1, 32, 0, c10::cuda::getCurrentCUDAStream()>>>(x); }

#include <cublas_v2.h>

__global__ void fill(float* x) { x[threadIdx.x] = 1; }

extern "C" const char* status_name() { return cublasGetStatusName(CUBLAS_STATUS_SUCCESS); }

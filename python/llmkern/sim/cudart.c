// The simulator's stand-in for cudart. It is linked statically and hidden, so that a real cudart in
// the same process neither sees nor shadows it.
//
// Kernels register while the library loads, so that is recorded here. Every other call goes to the
// method of the same name in cudart.py, with each argument as one 64-bit word.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef uint64_t Word;
typedef int64_t (*Handler)(const char* function, const Word* arguments, int count);
typedef struct {
  unsigned x, y, z;
} Dim3;

// cudaLaunchConfig_t.
typedef struct {
  Dim3 grid, block;
  size_t shared_bytes;
  void* stream;
  void* attributes;
  unsigned attribute_count;
} LaunchConfig;

typedef struct {
  int magic, version;
  const char* fatbin;
} FatbinWrapper;

typedef struct Kernel {
  const void* stub;
  const char* name;
  const char* fatbin;
  struct Kernel* next;
} Kernel;

enum { kInitializationError = 3, kFatbinHeaderBytes = 16 };

static Handler handler;
static Kernel* kernels;
static _Thread_local LaunchConfig pushed;

#pragma GCC visibility push(default)

void llmkern_sim_attach(Handler python) { handler = python; }

// The PTX name of the kernel behind a host stub, and the fatbin that holds it.
const char* llmkern_sim_kernel(const void* stub, const char** fatbin, uint64_t* fatbin_bytes) {
  for (const Kernel* kernel = kernels; kernel; kernel = kernel->next) {
    if (kernel->stub != stub) continue;
    *fatbin = kernel->fatbin;
    memcpy(fatbin_bytes, kernel->fatbin + 8, sizeof *fatbin_bytes);
    *fatbin_bytes += kFatbinHeaderBytes;
    return kernel->name;
  }
  return NULL;
}

#pragma GCC visibility pop
#pragma GCC visibility push(hidden)

#define FORWARD(...)                                  \
  const Word words[] = {0, ##__VA_ARGS__};            \
  const int count = sizeof words / sizeof(Word) - 1;  \
  if (!handler) return (int64_t)kInitializationError; \
  return handler(__func__, words + 1, count)

// What nvcc's generated code calls. A pointer parameter is declared as a Word throughout.

const FatbinWrapper* __cudaRegisterFatBinary(const FatbinWrapper* wrapper) { return wrapper; }
void __cudaRegisterFatBinaryEnd(void) {}
void __cudaUnregisterFatBinary(void) {}
void __cudaRegisterVar(void) {}
char __cudaInitModule(void) { return 1; }

void __cudaRegisterFunction(const FatbinWrapper* wrapper, const void* stub, const char* name) {
  Kernel* kernel = malloc(sizeof *kernel);
  *kernel = (Kernel){stub, name, wrapper->fatbin, kernels};
  kernels = kernel;
}

unsigned __cudaPushCallConfiguration(Dim3 grid, Dim3 block, size_t shared_bytes, void* stream) {
  pushed = (LaunchConfig){grid, block, shared_bytes, stream, NULL, 0};
  return 0;
}

int __cudaPopCallConfiguration(Dim3* grid, Dim3* block, size_t* shared_bytes, void** stream) {
  *grid = pushed.grid;
  *block = pushed.block;
  *shared_bytes = pushed.shared_bytes;
  *stream = pushed.stream;
  return 0;
}

// Launching.

int cudaLaunchKernelExC(const LaunchConfig* config, Word stub, Word arguments) {
  FORWARD((Word)config, stub, arguments);
}

int cudaLaunchKernel(Word stub, Dim3 grid, Dim3 block, Word arguments, size_t shared_bytes) {
  const LaunchConfig config = {grid, block, shared_bytes, NULL, NULL, 0};
  return cudaLaunchKernelExC(&config, stub, arguments);
}

// From CUDA 13, <<<>>> goes through a handle. Here the handle is the stub.
int __cudaGetKernel(Word* handle, Word stub) {
  *handle = stub;
  return 0;
}

int __cudaLaunchKernel(Word stub, Dim3 grid, Dim3 block, Word arguments, size_t shared_bytes) {
  return cudaLaunchKernel(stub, grid, block, arguments, shared_bytes);
}

// The runtime API. Streams are left out, as all work is done before its call returns.

int cudaDeviceSynchronize(void) { FORWARD(); }
int cudaStreamSynchronize(void) { FORWARD(); }
int cudaMalloc(Word address, size_t bytes) { FORWARD(address, bytes); }
int cudaFree(Word address) { FORWARD(address); }
int cudaSetDevice(int device) { FORWARD(device); }
int cudaGetDevice(Word device) { FORWARD(device); }
int cudaGetDeviceCount(Word devices) { FORWARD(devices); }
int cudaDriverGetVersion(Word version) { FORWARD(version); }
int cudaDeviceGetAttribute(Word value, int attribute) { FORWARD(value, attribute); }
int cudaFuncSetAttribute(Word stub, int attribute, int value) { FORWARD(stub, attribute, value); }
int cudaMemsetAsync(Word memory, int value, size_t bytes) { FORWARD(memory, value, bytes); }
int cudaMemcpyAsync(Word to, Word from, size_t bytes) { FORWARD(to, from, bytes); }
int cudaGetLastError(void) { FORWARD(); }
int cudaPeekAtLastError(void) { FORWARD(); }
Word cudaGetErrorName(int error) { FORWARD(error); }
Word cudaGetErrorString(int error) { FORWARD(error); }

int cudaStreamIsCapturing(Word stream, Word status) {
  (void)stream;
  FORWARD(status);
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(Word blocks, Word stub, int threads,
                                                           size_t shared_bytes) {
  FORWARD(blocks, stub, threads, shared_bytes);
}

int cudaOccupancyMaxActiveClusters(Word clusters, Word stub, Word config) {
  FORWARD(clusters, stub, config);
}

// The driver API, which a variant only ever reaches by looking a function up.

static int cuThreadExchangeStreamCaptureMode(Word mode) { FORWARD(mode); }
static int cuCtxSetCurrent(void) { return 0; }

static int cuCtxGetCurrent(void** context) {
  *context = NULL;
  return 0;
}

static int cuTensorMapEncodeTiled(Word map, int type, unsigned rank, Word address, Word shape,
                                  Word strides, Word box, Word steps, int interleave, int swizzle,
                                  int promotion, int fill) {
  (void)promotion;
  FORWARD(map, type, rank, address, shape, strides, box, steps, interleave, swizzle, fill);
}

static void* driver_function(const char* name) {
  static const struct {
    const char* name;
    void* address;
  } functions[] = {
      {"cuCtxGetCurrent", cuCtxGetCurrent},
      {"cuCtxSetCurrent", cuCtxSetCurrent},
      {"cuDriverGetVersion", cudaDriverGetVersion},
      {"cuTensorMapEncodeTiled", cuTensorMapEncodeTiled},
      {"cuThreadExchangeStreamCaptureMode", cuThreadExchangeStreamCaptureMode},
  };
  for (size_t i = 0; i < sizeof functions / sizeof *functions; ++i) {
    if (!strcmp(name, functions[i].name)) return functions[i].address;
  }
  return NULL;
}

static int cuGetProcAddress(const char* name, void** function, int version, Word flags,
                            int* not_found) {
  (void)flags;
  FORWARD((Word)driver_function(name), (Word)function, version, (Word)not_found);
}

int cudaGetDriverEntryPointByVersion(const char* name, Word function, unsigned version, Word flags,
                                     Word not_found) {
  (void)flags;
  FORWARD((Word)driver_function(name), function, version, not_found);
}

int cudaGetDriverEntryPoint(const char* name, Word function, Word flags, Word not_found) {
  (void)flags;
  FORWARD((Word)driver_function(name), function, not_found);
}

// Host code that opens the driver's library gets this one. Other libraries open as they would.

static char driver_library;

void* dlopen(const char* path, int flags) {
  if (path && !strcmp(path, "libcuda.so.1")) return &driver_library;
  return dlmopen(LM_ID_BASE, path, flags);
}

#ifdef __x86_64__
#define FIRST_GLIBC "GLIBC_2.2.5"
#else
#define FIRST_GLIBC "GLIBC_2.17"
#endif

void* dlsym(void* library, const char* name) {
  if (library != &driver_library) {
    __typeof__(&dlsym) glibc_dlsym = dlvsym(RTLD_DEFAULT, "dlsym", FIRST_GLIBC);
    return glibc_dlsym(library, name);
  }
  return strcmp(name, "cuGetProcAddress_v2") ? driver_function(name) : cuGetProcAddress;
}

#pragma GCC visibility pop

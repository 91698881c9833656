// Each kernel is right, unless `planted` is set. It runs as two blocks of 128 threads on 256 ints.
// Where one thread is enough to go wrong, it is the victim: block 1, warp 2.
#include <cooperative_groups.h>
#include <cuda_pipeline.h>

#include <cstdint>

#define KERNEL(name) extern "C" __global__ void __launch_bounds__(128) name(int* data, bool planted)

namespace {

__device__ bool victim() { return blockIdx.x == 1 && threadIdx.x == 70; }
__device__ int& own(int* data) { return data[blockIdx.x * 128 + threadIdx.x]; }
__device__ int across() { return threadIdx.x ^ 32; }
__device__ uint32_t address(const void* shared) { return __cvta_generic_to_shared(shared); }
__device__ void fence_proxy() { asm volatile("fence.proxy.async;" ::: "memory"); }

// Counts one arrival a phase.
struct Mbarrier {
  uint64_t state;

  __device__ void create() {
    if (threadIdx.x == 0) asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(address(this)));
  }
  __device__ void load(void* to, const void* from, int bytes, int expected) {
    if (threadIdx.x != 0) return;
    asm volatile(
        "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %4;\n"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%1], [%2], %3, [%0];" ::
            "r"(address(this)),
        "r"(address(to)), "l"(from), "r"(bytes), "r"(expected)
        : "memory");
  }
  __device__ void wait() {
    asm volatile(
        "{ .reg .pred ended; again: mbarrier.try_wait.parity.shared.b64 ended, [%0], 0;\n"
        "@!ended bra again; }" ::"r"(address(this))
        : "memory");
  }
};

__device__ void start_store(void* to, const void* from) {
  asm volatile(
      "cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 512;\n"
      "cp.async.bulk.commit_group;" ::"l"(to),
      "r"(address(from))
      : "memory");
}
__device__ void finish_store() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Multiplies a tile of 64x16 zeros by its own first rows.
__device__ void start_wgmma(float (&sums)[4], int4* tile, bool fenced = true) {
  tile[threadIdx.x] = {};
  fence_proxy();
  __syncthreads();
  const uint64_t descriptor = address(tile) / 16 | 16ull << 32 | 3ull << 62;
  if (fenced) asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %4, 1, 1, 1, 0, 0;\n"
      "wgmma.commit_group.sync.aligned;"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "l"(descriptor)
      : "memory");
}
__device__ void finish_wgmma() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

}  // namespace

KERNEL(global_read_past_the_end) { own(data) = data[255 + (planted && victim())]; }

KERNEL(global_write_before_the_start) {
  if (victim()) data[-planted] = 1;
}

KERNEL(shared_write_past_the_end) {
  __shared__ int staged[128];
  staged[planted && victim() ? 128 : threadIdx.x] = 1;
  __syncthreads();
  own(data) = staged[across()];
}

KERNEL(local_read_past_the_end) {
  volatile int stack[8];
  for (int i = 0; i < 8; ++i) stack[i] = i;
  own(data) = stack[7 + (planted && victim())];
}

KERNEL(misaligned_vector) {
  if (victim()) *reinterpret_cast<int4*>(data + 4 + planted) = {1, 2, 3, 4};
}

KERNEL(read_before_cp_async_wait) {
  __shared__ int staged[128];
  __pipeline_memcpy_async(&staged[threadIdx.x], &own(data), 4);
  __pipeline_commit();
  if (!planted) __pipeline_wait_prior(0);
  if (victim()) own(data) = staged[threadIdx.x];
}

KERNEL(read_of_another_warps_cp_async) {
  __shared__ int staged[128];
  __pipeline_memcpy_async(&staged[threadIdx.x], &own(data), 4);
  __pipeline_commit();
  __pipeline_wait_prior(0);
  if (!planted) __syncthreads();
  if (victim()) own(data) = staged[across()];
}

KERNEL(read_without_barrier) {
  __shared__ int staged[128];
  staged[threadIdx.x] = own(data);
  if (!planted) __syncthreads();
  if (victim()) own(data) = staged[across()];
}

KERNEL(overwrite_without_barrier) {
  __shared__ int staged[128];
  staged[threadIdx.x] = own(data);
  __syncthreads();
  own(data) = staged[across()];
  if (!planted) __syncthreads();
  if (victim()) reinterpret_cast<char*>(&staged[threadIdx.x])[1] = 1;
  __syncthreads();
  own(data) += staged[0];
}

KERNEL(two_warps_write_one_word) {
  __shared__ int flag;
  flag = planted ? threadIdx.x / 32 : data[0];
  __syncthreads();
  if (victim()) own(data) = flag;
}

KERNEL(read_before_bulk_wait) {
  __shared__ alignas(16) int staged[128];
  __shared__ Mbarrier full;
  full.create();
  __syncthreads();
  full.load(staged, data, 512, 512);
  if (!(planted && threadIdx.x / 32 == 2)) full.wait();
  if (victim()) own(data) = staged[0];
}

KERNEL(mbarrier_used_before_its_init_is_visible) {
  __shared__ alignas(16) int staged[128];
  __shared__ Mbarrier full;
  full.create();
  if (!planted) __syncthreads();
  full.load(staged, data, 512, 512);
  if (victim()) full.wait();
}

KERNEL(mbarrier_expects_too_many_bytes) {
  __shared__ alignas(16) int staged[128];
  __shared__ Mbarrier full;
  full.create();
  __syncthreads();
  full.load(staged, data, 512, planted ? 528 : 512);
  if (victim()) full.wait();
}

KERNEL(overwrite_during_bulk_store) {
  __shared__ alignas(16) int staged[128];
  staged[threadIdx.x] = threadIdx.x;
  fence_proxy();
  __syncthreads();
  if (victim()) {
    start_store(data, staged);
    if (!planted) finish_store();
    staged[3] = 0;
    finish_store();
  }
}

KERNEL(bulk_store_without_fence) {
  __shared__ alignas(16) int staged[128];
  staged[threadIdx.x] = threadIdx.x;
  if (!planted) fence_proxy();
  __syncthreads();
  if (victim()) start_store(data, staged);
  finish_store();
}

KERNEL(accumulator_read_before_wgmma_wait) {
  __shared__ alignas(256) int4 tile[128];
  float sums[4] = {};
  start_wgmma(sums, tile);
  if (!planted) finish_wgmma();
  if (victim()) own(data) = sums[2];
  finish_wgmma();
}

KERNEL(overwrite_during_wgmma) {
  __shared__ alignas(256) int4 tile[128];
  float sums[4] = {};
  start_wgmma(sums, tile);
  if (!planted) finish_wgmma();
  if (victim()) tile[5].x = 1;
  finish_wgmma();
}

KERNEL(first_wgmma_without_fence) {
  __shared__ alignas(256) int4 tile[128];
  float sums[4] = {};
  start_wgmma(sums, tile, !planted);
  finish_wgmma();
}

// From one wgmma to the next, an accumulator needs no fence unless something else uses it.
KERNEL(accumulator_scaled_without_wgmma_fence) {
  __shared__ alignas(256) int4 tiles[2][128];
  float sums[4] = {};
  start_wgmma(sums, tiles[0]);
  finish_wgmma();
  if (planted && victim()) asm volatile("add.f32 %0, %0, %0;" : "+f"(sums[1]));
  start_wgmma(sums, tiles[1], false);
  finish_wgmma();
}

KERNEL(halves_wait_at_different_barriers) {
  const int name = 1 + (planted && blockIdx.x == 1 && threadIdx.x >= 64);
  asm volatile("bar.sync %0, 128;" ::"r"(name));
}

KERNEL(spin_on_a_flag_that_nobody_sets) {
  volatile int* flag = data;
  if (victim()) {
    while (*flag != 7) continue;
  }
  if (blockIdx.x == 0 && threadIdx.x == 0 && !planted) *flag = 7;
}

// Three such blocks share a register file, so each starts with 168 registers a thread.
extern "C" __global__ void __launch_bounds__(128, 3)
    more_registers_than_the_block_has(int*, bool planted) {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
  asm volatile("setmaxnreg.inc.sync.aligned.u32 168;");
  if (planted && blockIdx.x == 1) asm volatile("setmaxnreg.inc.sync.aligned.u32 176;");
}

extern "C" __global__ void __cluster_dims__(2)
    read_of_a_block_that_exited(int* data, bool planted) {
  __shared__ int staged[128];
  const auto cluster = cooperative_groups::this_cluster();
  staged[threadIdx.x] = 1;
  cluster.sync();
  if (planted && blockIdx.x == 0) return;
  if (planted) cluster.sync();
  if (victim()) own(data) = *cluster.map_shared_rank(staged, 0);
  cluster.sync();
}

KERNEL(trap) {
  if (planted && victim()) __trap();
}

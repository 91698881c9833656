// The kernels before and after the main one. A block takes one slot of queries.
#pragma once

#include "csrc/attention/backward/pass.cuh"
#include "csrc/attention/schedule.cuh"

namespace llmkern::attention::backward {

inline constexpr int kRowThreads = 4 * kSlotRows;

// Tokens outside every sequence come as sequences without keys, whose index is not their own.
__device__ __forceinline__ bool has_slot(const QueryTile& tile) { return tile.sequence.keys > 0; }

__device__ __forceinline__ int64_t slot_of(const Pass& pass, const QueryTile& tile) {
  return pass.first_slot(tile.sequence, tile.first_head) + tile.first_row / kSlotRows;
}

// Works out the rows' terms, and zeroes their sums. Four lanes share a row.
template <class Element>
__global__ void __launch_bounds__(kRowThreads)
    prepare_kernel(const __grid_constant__ Pass pass,
                   const __grid_constant__ Schedule<kSlotRows> schedule) {
  const Problem& problem = pass.problem;
  QueryTile tile;
  if (!schedule.find(problem, blockIdx.x, tile) || !has_slot(tile)) return;
  const int64_t slot = slot_of(pass, tile);
  const int row = threadIdx.x / 4;
  const auto of_row = [&](const Rows& rows) { return tile.address(problem, rows, row); };

  float delta = 0, lse = -kInfinity, dlse = 0;
  if (tile.has(problem, row)) {
    lse = *reinterpret_cast<const float*>(of_row(problem.lse)) * kLog2E;
    if (pass.dlse.data) dlse = *reinterpret_cast<const float*>(of_row(pass.dlse));
    const auto add = [&](uint32_t out, uint32_t dout) {
      const float2 a = Element::unpack(out), b = Element::unpack(dout);
      delta += a.x * b.x + a.y * b.y;
    };
#pragma unroll 4
    for (int chunk = threadIdx.x % 4; chunk < problem.head_dim / 8; chunk += 4) {
      const uint4 a = __ldg(reinterpret_cast<const uint4*>(of_row(problem.out)) + chunk);
      const uint4 b = __ldg(reinterpret_cast<const uint4*>(of_row(pass.dout)) + chunk);
      add(a.x, b.x), add(a.y, b.y), add(a.z, b.z), add(a.w, b.w);
    }
  }
  // Dropout's gain is left out of everything until the gradients are stored.
  delta = (sum_across<4>(delta) - dlse) / pass.extras.dropout.gain;
  if (threadIdx.x % 4 == 0) {
    pass.terms[slot].lse[row] = lse == -kInfinity ? kInfinity : lse;
    pass.terms[slot].delta[row] = lse == -kInfinity ? 0 : delta;
  }

#pragma unroll 1
  for (int copy = 0; copy < pass.copies; ++copy) {
    float4* sums = reinterpret_cast<float4*>(pass.sums_of(copy, slot));
#pragma unroll 1
    for (int i = threadIdx.x; i < pass.slot_floats / 4; i += kRowThreads) sums[i] = {};
  }
}

// Writes NaN to one head of a bad sequence's dk and dv, unless it is unclear where those are.
__device__ __forceinline__ void spoil_keys(const Pass& pass, int index, int head) {
  const Problem& problem = pass.problem;
  Span keys = {0, problem.capacity};
  if (problem.cu_seqlens_k) keys = {problem.cu_seqlens_k[index], problem.cu_seqlens_k[index + 1]};
  if (keys.begin < 0 || keys.end > problem.capacity) return;
#pragma unroll 1
  for (int64_t key = int64_t{keys.begin} + threadIdx.x; key < keys.end; key += kRowThreads) {
#pragma unroll 1
    for (int chunk = 0; chunk < problem.head_dim / 8; ++chunk) {
      constexpr uint4 kNans = {~0u, ~0u, ~0u, ~0u};
      reinterpret_cast<uint4*>(pass.dk.at(index, key, head))[chunk] = kNans;
      reinterpret_cast<uint4*>(pass.dv.at(index, key, head))[chunk] = kNans;
    }
  }
}

// Turns the sums into dq. A thread takes what four lanes added to a fragment: 8 features of 2 rows.
template <class Element>
__global__ void __launch_bounds__(kRowThreads)
    finish_kernel(const __grid_constant__ Pass pass,
                  const __grid_constant__ Schedule<kSlotRows> schedule) {
  const Problem& problem = pass.problem;
  QueryTile tile;
  if (!schedule.find(problem, blockIdx.x, tile)) return;
  const Sequence& sequence = tile.sequence;
  if (sequence.bad && tile.first_row == 0) spoil_keys(pass, sequence.index, tile.first_head);

  const float factor = sequence.bad ? kNan : problem.scale * pass.extras.dropout.gain;
  const int copies = has_slot(tile) ? pass.copies : 0;
  const int quad = threadIdx.x % 8, row_tile = threadIdx.x / 64;
#pragma unroll 1
  for (int chunk = threadIdx.x / 8 % 8; chunk < problem.head_dim / 8; chunk += 8) {
    const int fragment = row_tile * pass.slot_floats / 4 + chunk * kFragmentFloats;
    float sums[4][4] = {};  // By lane and register.
#pragma unroll 1
    for (int copy = 0; copy < copies; ++copy) {
      const float* first = static_cast<const float*>(__builtin_assume_aligned(
          pass.sums_of(copy, slot_of(pass, tile)) + fragment + in_fragment(4 * quad, 0), 16));
#pragma unroll
      for (int i = 0; i < 16; ++i) sums[i / 4][i % 4] += first[in_fragment(i / 4, i % 4)];
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = 16 * row_tile + 8 * half + quad;
      const auto pair = [&](int lane) {
        return Element::pack(factor * sums[lane][2 * half], factor * sums[lane][2 * half + 1]);
      };
      if (tile.has(problem, row)) {
        reinterpret_cast<uint4*>(tile.address(problem, pass.dq, row))[chunk] = {pair(0), pair(1),
                                                                                pair(2), pair(3)};
      }
    }
  }
}

}  // namespace llmkern::attention::backward

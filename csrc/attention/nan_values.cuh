// Keeps a NaN among an FP8 cache's values from the rows that do not see its key.
//
// Those rows have a weight of 0 for it, but 0 times NaN is NaN. So in a tile that the mask cuts,
// the NaN is written straight into the output of the rows that see it, and then becomes a zero.
#pragma once

#include "csrc/attention/shared_tile.cuh"

namespace llmkern::attention {

// The top bit of each value in `word` that is NaN. They are FP8 of kBytes each: raw, or widened.
template <int kBytes>
__device__ __forceinline__ uint32_t nan_bits(uint32_t word) {
  constexpr uint32_t kTop = kBytes == 1 ? 0x80808080 : 0x80008000;
  constexpr uint32_t kCarry = kBytes == 1 ? 0x01010101 : 0x04000400;
  return ((word & ~kTop) + kCarry) & kTop;
}

// The whole block calls this, once all kKeys `values` from `key` on have arrived. The warp's rows
// begin at `warp_row`. Raw values give an output in the order of products.cuh.
template <int kThreads, int kKeys, int kChunks, int kRowTiles, int kHeadDim>
__device__ __forceinline__ void confine_nan(const Problem& problem, const Mask& mask,
                                            SharedTile<kChunks> values, int key, int warp_row,
                                            Accumulator<kRowTiles, kHeadDim>& output) {
  constexpr int kBytes = 16 * kChunks / kHeadDim, kTileBytes = kKeys * values.kRowBytes;
  uint32_t found = 0;
#pragma unroll 1
  for (int offset = 16 * threadIdx.x; offset < kTileBytes; offset += 16 * kThreads) {
    const uint4 words = load_shared<uint4>(values.base + offset);
    for (uint32_t word : {words.x, words.y, words.z, words.w}) found |= nan_bits<kBytes>(word);
  }
  if (!__syncthreads_or(found)) return;

#pragma unroll 1
  for (int i = 0; i < kKeys * output.kThreadRows; ++i) {
    const int row = i / output.kThreadRows, own_row = i % output.kThreadRows;
    const Span span = mask.of_row(problem, warp_row + output.row(own_row), key);
    if (key + row < span.begin || key + row >= span.end) continue;
#pragma unroll 1
    for (int own_column = 0; own_column < output.kThreadColumns; ++own_column) {
      const int column = output.first_column() + output.column_offset(own_column);
      const int byte =
          kBytes == 1 ? column / 16 * 16 + column % 8 * 2 + column / 8 % 2 : 2 * column;
      const uint32_t chunk = values.address(0, row, 0, byte / 16 % 8) + byte / 128 * 1024;
      const uint32_t word = load_shared<uint32_t>(chunk + byte % 16 / 4 * 4);
      if (!(nan_bits<kBytes>(word) >> 8 * (byte % 4 + kBytes - 1) & 0x80)) continue;
#pragma unroll
      for (int r = 0; r < output.kThreadRows; ++r) {
#pragma unroll
        for (int c = 0; c < output.kThreadColumns; ++c) {
          if (r == own_row && c == own_column) output.at(r, c) = kNan;
        }
      }
    }
  }

  __syncthreads();
#pragma unroll 1
  for (int offset = 4 * threadIdx.x; offset < kTileBytes; offset += 4 * kThreads) {
    uint32_t& word = shared_object<uint32_t>(values.base + offset);
    word &= ~((nan_bits<kBytes>(word) >> (8 * kBytes - 1)) * ((1 << 8 * kBytes) - 1));
  }
  __syncthreads();
}

}  // namespace llmkern::attention

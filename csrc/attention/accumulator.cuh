// A warp's float32 results, laid out as both mma.sync and wgmma leave them.
#pragma once

#include <cstdint>

#include "llmkern/ptx/warp.cuh"

namespace llmkern::attention {

// kRowTiles tiles of 16 rows, one below the other. Of each tile, lane 4g + t holds rows g and
// g + 8, and of every 8 columns 2t and 2t + 1. So the four lanes of a quad share their rows.
template <int kRowTiles, int kColumns>
struct Accumulator {
  static constexpr int kThreadRows = 2 * kRowTiles;
  static constexpr int kThreadColumns = kColumns / 4;

  float registers[kRowTiles][kColumns / 2];  // In the instructions' order.

  // The thread's r-th row and c-th column, and where they are among the warp's.
  __device__ __forceinline__ float& at(int r, int c) {
    return registers[r / 2][c / 2 * 4 + r % 2 * 2 + c % 2];
  }
  static __device__ __forceinline__ int row(int r) { return 8 * r + lane_index() / 4; }
  static __device__ __forceinline__ int first_column() { return lane_index() % 4 * 2; }
  static __device__ constexpr int column_offset(int c) { return c / 2 * 8 + c % 2; }

  __device__ __forceinline__ void scale_row(int r, float factor) {
#pragma unroll
    for (int c = 0; c < kThreadColumns; ++c) at(r, c) *= factor;
  }

  // The `index`-th kPart columns, as an accumulator of their own.
  template <int kPart>
  __device__ __forceinline__ Accumulator<kRowTiles, kPart>& part(int index) {
    static_assert(kRowTiles == 1);
    return *reinterpret_cast<Accumulator<1, kPart>*>(registers[0] + index * kPart / 2);
  }

  // Columns 16 * step to 16 * step + 15 of a tile, as the left operand of the next product.
  template <class Element>
  __device__ __forceinline__ uint4 operand(int tile, int step) const {
    const float* x = registers[tile] + 8 * step;
    return {Element::pack(x[0], x[1]), Element::pack(x[2], x[3]), Element::pack(x[4], x[5]),
            Element::pack(x[6], x[7])};
  }
};

// An accumulator's columns as rows. Logits take a query for each row, and the backward
// pass has a key there.
template <int kRowTiles, int kColumns>
struct Transposed {
  using Source = Accumulator<kRowTiles, kColumns>;
  static constexpr int kThreadRows = Source::kThreadColumns;
  static constexpr int kThreadColumns = Source::kThreadRows;

  Source& source;

  __device__ __forceinline__ float& at(int r, int c) { return source.at(c, r); }
  static __device__ __forceinline__ int row(int r) {
    return Source::first_column() + Source::column_offset(r);
  }
  static __device__ __forceinline__ int first_column() { return Source::row(0); }
  static __device__ constexpr int column_offset(int c) { return 8 * c; }
};

}  // namespace llmkern::attention

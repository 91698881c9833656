// The mma.sync kernel: CUTLASS's cp.async multistage mainloop, one block for each tile and part of
// K. It runs on every GPU from sm80, and on FP8 from sm89.
//
// All shared memory and every barrier belong to the mainloop. Its warps stand column by column in
// the tile, and so do the 16x8 blocks in a warp's sums.
#pragma once

#include <cutlass/gemm/threadblock/default_mma.h>

#include "dispatch.cuh"

namespace llmkern::quantization {

using cutlass::gemm::GemmShape;

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads)
    sm80_gemm(const __grid_constant__ typename Kernel::Params params) {
  extern __shared__ __align__(128) char shared[];
  Kernel::run(params, *reinterpret_cast<typename Kernel::SharedStorage*>(shared));
}

// `Operator` says how FP8 accumulates: OpMultiplyAdd moves the tensor cores' sums into FP32 after
// each step of the tile's K, and OpMultiplyAddFastAccum never does.
template <class Element, class Operator, class Tile, class WarpTile, int kStages,
          bool kSwapped_ = false>
struct Sm80Gemm {
  using Sum = SumOf<Element>;
  using Mainloop = typename cutlass::gemm::threadblock::DefaultMma<
      Element, cutlass::layout::RowMajor, kRowAlignment, Element, cutlass::layout::ColumnMajor,
      kRowAlignment, Sum, cutlass::layout::RowMajor, cutlass::arch::OpClassTensorOp,
      cutlass::arch::Sm80, Tile, WarpTile, GemmShape<16, 8, 32>, kStages, Operator>::ThreadblockMma;
  using RowIterator = typename Mainloop::IteratorA;
  using ColumnIterator = typename Mainloop::IteratorB;
  using SharedStorage = typename Mainloop::SharedStorage;
  static_assert(sizeof(SharedStorage) <= LLMKERN_SHARED_BYTES, "too much shared memory");
  static_assert(WarpTile::kK == Tile::kK, "nothing adds up warps that share K");

  static constexpr int kRows = Tile::kM, kColumns = Tile::kN;
  static constexpr bool kSwapped = kSwapped_;
  static constexpr int kBlocks = 1;
  static constexpr int kThreads = 32 * Mainloop::WarpCount::kCount;
  // The largest tile is a little faster, but loses more than that to a last wave that is not full.
  static constexpr double kLeastWaves = kRows * kColumns > 128 * 128 ? 2 : 0.5;

  struct Params {
    Operand rows, columns;
    typename RowIterator::Params row_steps;
    typename ColumnIterator::Params column_steps;
    int depth;
    Epilogue epilogue;
  };

  static void launch(Call& call, const Operand& rows, const Operand& columns,
                     const Problem& problem) {
    Launch shape = {dim3(tiles<Sm80Gemm>(problem), problem.splits), kThreads,
                    sizeof(SharedStorage)};
    shape.overlap_previous = true;
    call.launch<sm80_gemm<Sm80Gemm>>(
        shape,
        Params{rows, columns, cutlass::layout::RowMajor(rows.stride),
               cutlass::layout::ColumnMajor(columns.stride), problem.depth, problem.epilogue});
  }

  __device__ static void run(const Params& params, SharedStorage& shared) {
    const int2 tile =
        tile_in_bands<kSwapped ? 1 : 8>(blockIdx.x, cutlass::ceil_div(params.rows.rows, kRows),
                                        cutlass::ceil_div(params.columns.rows, kColumns));
    const int row = tile.x * kRows, column = tile.y * kColumns;
    const int split = blockIdx.y;
    const int warp = __shfl_sync(kAllLanes, warp_index(), 0);

    const auto corner = [&](const Operand& operand, int first) {
      return static_cast<Element*>(const_cast<void*>(operand.data)) + first * operand.stride +
             split * params.depth;
    };
    const RowIterator rows(params.row_steps, corner(params.rows, row),
                           {params.rows.rows - row, params.depth}, threadIdx.x);
    const ColumnIterator columns(params.column_steps, corner(params.columns, column),
                                 {params.depth, params.columns.rows - column}, threadIdx.x);

    wait_for_previous_kernel();
    typename Mainloop::FragmentC fragment;
    fragment.clear();
    Mainloop mainloop(shared, threadIdx.x, warp, lane_index());
    mainloop(cutlass::ceil_div(params.depth, Tile::kK), fragment, rows, columns, fragment);
    let_next_kernel_start();

    constexpr int kRowBlocks = WarpTile::kM / 16, kColumnBlocks = WarpTile::kN / 8;
    WarpSums<Sum, kRowBlocks, kColumnBlocks> sums;
    sums.first_row = row + warp % Mainloop::WarpCount::kM * WarpTile::kM;
    sums.row_block_step = 16;
    sums.first_column = column + warp / Mainloop::WarpCount::kM * WarpTile::kN;
#pragma unroll
    for (int i = 0; i < 4 * kRowBlocks * kColumnBlocks; ++i) {
      sums.blocks[i / 4 % kRowBlocks][i / 4 / kRowBlocks][i % 4] = fragment[i];
    }
    finish<kSwapped>(params.epilogue, sums, split);
  }
};

// The tiles, as rows x columns x K. Each fits the 99 KiB of sm86, sm89 and sm120.
template <class Element, class Operator>
struct Sm80Tiles {
  template <class Tile, class WarpTile, int kStages, bool kSwapped = false>
  using Gemm = Sm80Gemm<Element, Operator, Tile, WarpTile, kStages, kSwapped>;

  // Decode: many stages keep 32 KiB or more of weights in flight from each block.
  using Narrow = Gemm<GemmShape<64, 16, 128>, GemmShape<16, 16, 128>, 6, true>;
  using Wide = Gemm<GemmShape<64, 64, 128>, GemmShape<32, 32, 128>, 5, true>;
  using Few = Swapped<Narrow, Wide>;
  // Prefill: 64x64 is the most that a warp's registers hold, and reads shared memory least.
  using Large = Gemm<GemmShape<128, 128, 64>, GemmShape<64, 64, 64>, 3>;
  using Largest = Gemm<GemmShape<128, 256, 64>, GemmShape<64, 64, 64>, 4>;
  // Accurate FP8 keeps two sets of sums, so a warp takes half as many.
  using LargeTwoSums = Gemm<GemmShape<128, 128, 64>, GemmShape<64, 32, 64>, 5>;
};

}  // namespace llmkern::quantization

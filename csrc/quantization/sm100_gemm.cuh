// The tcgen05 kernel: CUTLASS's own, with our epilogue in the place of its one. One warp loads with
// TMA, one issues the MMAs into tensor memory, and four finish a tile from there while the next is
// multiplied into another part of it.
//
// A block's tile has 128 rows. Row r is lane r of tensor memory, and a finishing warp can reach
// only its own 32 lanes.
#pragma once

#include "tma_mainloop.cuh"

#include <cutlass/gemm/kernel/gemm_universal_decl.h>
#include <cutlass/epilogue/collective/detail.hpp>
#include <cutlass/gemm/kernel/tile_scheduler.hpp>

#include <cutlass/gemm/collective/builders/sm100_umma_builder.inl>
#include <cutlass/gemm/collective/sm100_mma_warpspecialized.hpp>
#include <cutlass/gemm/kernel/sm100_gemm_tma_warpspecialized.hpp>

namespace llmkern::quantization {

template <int kColumns, bool kSwapped>
struct Sm100Epilogue {
  // What CUTLASS asks of any epilogue. Ours has no C to load and no workspace.
  using ElementC = void;
  using ElementD = void;
  using StrideC = cute::Stride<int64_t, cute::_1, int64_t>;
  using StrideD = StrideC;
  using Arguments = Epilogue;
  using Params = Epilogue;
  struct SharedStorage {};

  template <class Shape>
  static Params to_underlying_arguments(const Shape&, const Arguments& arguments, void*) {
    return arguments;
  }
  template <class Shape>
  static size_t get_workspace_size(const Shape&, const Arguments&) {
    return 0;
  }

  // Reads 16 lanes by 16 columns, as two blocks in mma.sync's layout.
  using CopyOpT2R = cute::SM100_TMEM_LOAD_16dp256b2x;
  using EpilogueTile = Extents<128, std::min(kColumns, 128)>;  // What the registers hold at once.
  static constexpr int ThreadCount = 128;
  static constexpr uint32_t TmaTransactionBytes = 0;

  const Epilogue& epilogue;

  __device__ Sm100Epilogue(const Params& params, SharedStorage&) : epilogue(params) {}

  template <bool, class Pipeline, class Stage, class Shape, class Tile, class Coordinate,
            class Accumulator>
  __device__ auto operator()(Pipeline pipeline, Stage stage, Shape, Tile, Coordinate at,
                             const Accumulator& accumulator, SharedStorage&) const {
    static_assert(cute::size<0>(Tile{}) == 128);
    constexpr int kStep = cute::size<1>(EpilogueTile{});
    constexpr uint32_t kLane = 1 << 16;  // An address is a lane above a column.
    const int warp_row = warp_index() % 4 * 32;

    wait_for_previous_kernel();  // It has ended, but only the loading warp has seen that.
#pragma unroll 1
    for (int column = 0; column < kColumns; column += kStep) {
      WarpSums<float, 2, kStep / 8> sums;
      sums.first_row = cute::get<0>(at) * 128 + warp_row;
      sums.row_block_step = 16;
      sums.first_column = cute::get<1>(at) * kColumns + column;
      const uint32_t corner = accumulator.data().get() + warp_row * kLane + column;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
#pragma unroll
        for (int j = 0; j < kStep / 8; j += 2) {
          load_blocks(corner + 16 * i * kLane + 8 * j, sums.blocks[i][j], sums.blocks[i][j + 1]);
        }
      }
      cutlass::arch::fence_view_async_tmem_load();
      if (column + kStep == kColumns) pipeline.consumer_release(stage);
      finish<kSwapped>(epilogue, sums, cute::get<3>(at));
    }
    ++stage;
    return cute::make_tuple(stage);
  }

  __device__ static void load_blocks(uint32_t address, float (&left)[4], float (&right)[4]) {
    auto& l = reinterpret_cast<uint32_t (&)[4]>(left);
    auto& r = reinterpret_cast<uint32_t (&)[4]>(right);
    CopyOpT2R::copy(address, l[0], l[1], l[2], l[3], r[0], r[1], r[2], r[3]);
  }
};

template <class Gemm>
__global__ void __launch_bounds__(Gemm::Kernel::MaxThreadsPerBlock, 1)
    sm100_gemm(const __grid_constant__ typename Gemm::Kernel::Params params) {
  extern __shared__ __align__(128) char shared[];
  typename Gemm::Kernel{}(params, shared);
}

// With `kClusterSize` of 2, a pair of SMs runs each MMA together, and each loads half of the
// columns.
template <int kClusterSize, int kColumns_, bool kSwapped_ = false>
struct Sm100Gemm {
  using Sum = float;
  static constexpr int kRows = 128, kColumns = kColumns_;
  static constexpr bool kSwapped = kSwapped_;
  static constexpr int kBlocks = 1;
  static constexpr double kLeastWaves = 0.25;  // Up to here, the wide tiles take one wave.

  using Schedule =
      std::conditional_t<kClusterSize == 2, cutlass::gemm::KernelTmaWarpSpecialized2SmSm100,
                         cutlass::gemm::KernelTmaWarpSpecialized1SmSm100>;
  using Kernel = cutlass::gemm::kernel::GemmUniversal<
      cute::Shape<int, int, int, int>,
      TmaMainloop<cutlass::arch::Sm100, cutlass::float_e4m3_t,
                  Extents<kRows * kClusterSize, kColumns, 128>, Extents<kClusterSize, 1, 1>,
                  Schedule, cutlass::gemm::collective::StageCountAutoCarveout</*barriers*/ 1024>>,
      cutlass::epilogue::collective::detail::Sm100TmaWarpSpecializedAdapter<
          Sm100Epilogue<kColumns, kSwapped>>>;

  static void launch(Call& call, const Operand& rows, const Operand& columns,
                     const Problem& problem) {
    static_assert(Kernel::SharedStorageSize <= LLMKERN_SHARED_BYTES, "too much shared memory");
#ifdef __CUDA_ARCH__
    static_assert(Kernel::IsGdcEnabled, "the kernel would not wait for the one that it overlaps");
#endif
    typename Kernel::Arguments arguments;
    arguments.problem_shape = {rows.rows, columns.rows, problem.depth, problem.splits};
    arguments.mainloop =
        mainloop_arguments<typename Kernel::CollectiveMainloop>(rows, columns, problem);
    arguments.epilogue = problem.epilogue;
    arguments.hw_info.device_id = call.device.index;
    arguments.hw_info.sm_count = call.device.multiprocessors;
    arguments.scheduler.max_swizzle_size = 1;

    const typename Kernel::Params params = Kernel::to_underlying_arguments(arguments, nullptr);
    Launch shape = {Kernel::get_grid_shape(params), Kernel::get_block_shape(),
                    Kernel::SharedStorageSize, kClusterSize};
    shape.overlap_previous = true;
    call.launch<sm100_gemm<Sm100Gemm>>(shape, params);
  }
};

}  // namespace llmkern::quantization

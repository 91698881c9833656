// The wgmma kernel: CUTLASS's TMA mainloop, in a block that takes tile after tile.
//
// The consumer warpgroups come first. Two of them either share each tile, 64 rows each, or take
// tiles in turn, so that one finishes its tile while the other has the tensor cores. After them,
// one warp loads the operands and the rest the epilogue's terms. The two blocks of a cluster have
// neighbouring tiles with the same rows, and each loads half of those for both.
//
// The mainloop's pipeline guards the operands' stages, and a ring the terms.
#pragma once

#include "llmkern/ptx/ring.cuh"
#include "sm90_epilogue.cuh"
#include "tma_mainloop.cuh"

#include <cutlass/gemm/collective/sm90_mma_tma_gmma_ss_warpspecialized.hpp>
#include <cutlass/gemm/collective/sm90_mma_tma_gmma_ss_warpspecialized_fp8.hpp>

#include <cutlass/gemm/collective/builders/sm90_gmma_builder.inl>

namespace llmkern::quantization {

template <class Gemm>
__global__ void __launch_bounds__(Gemm::kThreads, Gemm::kBlocks)
    sm90_gemm(const __grid_constant__ typename Gemm::Params params) {
  Gemm::run(params);
}

enum class Consumers { kOne, kSharing, kInTurn };

// CUTLASS's name for a mainloop. Its accurate FP8 one moves the tensor cores' sums into FP32 after
// each step of the tile's K, and the fast one never does.
template <bool kSharing, bool kFast>
using Sm90Schedule = std::conditional_t<
    kSharing,
    std::conditional_t<kFast, cutlass::gemm::KernelTmaWarpSpecializedCooperativeFP8FastAccum,
                       cutlass::gemm::KernelTmaWarpSpecializedCooperative>,
    std::conditional_t<kFast, cutlass::gemm::KernelTmaWarpSpecializedPingpongFP8FastAccum,
                       cutlass::gemm::KernelTmaWarpSpecializedPingpong>>;

// A kernel with one consumer is swapped, has a block for each tile, and fits a multiprocessor
// twice.
template <class Element, Consumers kConsumers, class Tile, bool kFastAccum = false>
struct Sm90Gemm {
  using Sum = SumOf<Element>;
  static constexpr int kRows = cute::size<0>(Tile{}), kColumns = cute::size<1>(Tile{});
  static constexpr int kDepth = cute::size<2>(Tile{});
  static constexpr bool kSwapped = kConsumers == Consumers::kOne;
  static constexpr int kBlocks = kSwapped ? 2 : 1;
  static constexpr int kClusterSize = kSwapped ? 1 : 2;
  static constexpr int kConsumerThreads = (kSwapped ? 1 : 2) * kWarpgroupSize;
  static constexpr int kThreads = kConsumerThreads + (kSwapped ? 2 * kWarpSize : kWarpgroupSize);
  static constexpr int kTermsThreads = kThreads - kConsumerThreads - kWarpSize;
  static constexpr int kTurns = kConsumers == Consumers::kInTurn ? 2 : 1;
  static constexpr int kTileThreads = kConsumerThreads / kTurns;

  using Terms = TileTerms<kSwapped ? kColumns : kRows, kSwapped ? kRows : kColumns>;
  using TermsRing = Ring<kTurns, sizeof(Terms)>;
  using Output = OutputRows<kColumns>;
  static constexpr int kOutputBytes = kSwapped ? 0 : kConsumerThreads / kWarpSize * Output::kBytes;
  static constexpr int kOwnBytes = kOutputBytes + TermsRing::kBytes + TermsRing::kBarrierBytes;
  static constexpr int kRoom = (LLMKERN_SHARED_BYTES + 1024) / kBlocks - 1024 - kOwnBytes;
  static constexpr int kStages = kRoom / ((kRows + kColumns) * kDepth + 2 * Mbarrier::kBytes);

  using Cluster = Extents<1, kClusterSize, 1>;
  using Mainloop = TmaMainloop<cutlass::arch::Sm90, Element, Tile, Cluster,
                               Sm90Schedule<kConsumers == Consumers::kSharing, kFastAccum>,
                               cutlass::gemm::collective::StageCount<kStages>>;
  using Pipeline = typename Mainloop::MainloopPipeline;

  // Offsets in shared memory, which begins with the stages.
  static constexpr int kOutputAt = sizeof(typename Mainloop::TensorStorage);
  static constexpr int kTermsAt = kOutputAt + kOutputBytes;
  static constexpr int kPipelineAt = kOutputAt + kOwnBytes;
  static constexpr int kSharedBytes = kPipelineAt + sizeof(typename Mainloop::PipelineStorage);

  struct Params {
    typename Mainloop::Params mainloop;
    CUtensorMap out;
    cute::Shape<int, int, int, int> shape;  // Rows, columns, depth and splits.
    int down, across;                       // The clusters' tiles along the rows and the columns.
    Epilogue epilogue;
  };

  // The time that the busiest block takes, in that of one column of one step. A step also costs as
  // much as kStepColumns more, and a tile's epilogue as kEpilogueSteps steps.
  static double time(const Device& device, const Problem& problem) {
    constexpr double kStepColumns = 40, kEpilogueSteps = 2;
    const int64_t across = tiles_along(problem.channels.rows, kColumns * kClusterSize);
    const int64_t waves =
        tiles_along(tiles_along(problem.tokens.rows, kRows) * across, resident_clusters(device));
    const double steps = waves * tiles_along(problem.depth, kDepth);
    if (kTurns == 2) return (steps + 2 * kEpilogueSteps) * (kColumns + kStepColumns / 2);
    return (steps + waves * kEpilogueSteps) * (kColumns + kStepColumns);
  }

  static void launch(Call& call, const Operand& rows, const Operand& columns,
                     const Problem& problem) {
    auto arguments = mainloop_arguments<Mainloop>(rows, columns, problem);
    arguments.mma_promotion_interval = kDepth / 32;
    const cute::Shape<int, int, int, int> shape = {rows.rows, columns.rows, problem.depth,
                                                   problem.splits};
    const Params params = {Mainloop::to_underlying_arguments(shape, arguments, nullptr),
                           kSwapped ? CUtensorMap{} : Output::map(problem.epilogue),
                           shape,
                           static_cast<int>(tiles_along(rows.rows, kRows)),
                           static_cast<int>(tiles_along(columns.rows, kColumns * kClusterSize)),
                           problem.epilogue};
    int clusters = params.down * params.across;
    if (!kSwapped) clusters = std::min(clusters, resident_clusters(call.device));
    Launch launch = {dim3(clusters, kClusterSize, problem.splits), kThreads, kSharedBytes,
                     dim3(1, kClusterSize)};
    launch.overlap_previous = true;
    call.launch<sm90_gemm<Sm90Gemm>>(launch, params);
  }

  __device__ static void run(const Params& params) {
    const uint32_t shared = dynamic_shared_address();
    const int warp = uniform(warp_index()) - kConsumerThreads / kWarpSize;
    const TermsRing terms = {shared + kTermsAt, shared + kTermsAt + TermsRing::kBytes};
    if (threadIdx.x == kConsumerThreads) Mainloop::prefetch_tma_descriptors(params.mainloop);
    if (threadIdx.x == kConsumerThreads + kWarpSize) {
      terms.initialize(kTermsThreads, kTileThreads / kWarpSize);
    }

    typename Pipeline::Params roles;
    roles.role = warp < 0 ? Pipeline::ThreadCategory::Consumer : Pipeline::ThreadCategory::Producer;
    roles.is_leader = threadIdx.x == kConsumerThreads;
    roles.num_consumers = kTileThreads;
    roles.transaction_bytes = Mainloop::TmaTransactionBytes;
    const Pipeline pipeline(shared_object<typename Mainloop::PipelineStorage>(shared + kPipelineAt),
                            roles, Cluster{});
    if constexpr (kClusterSize > 1) {
      cute::cluster_sync();
    } else {
      __syncthreads();
    }
    wait_for_previous_kernel();

    if (warp < 0) {
      if constexpr (!kSwapped) grow_registers<232>();
      consume(params, pipeline, terms);
    } else {
      if constexpr (!kSwapped) shrink_registers<40>();
      warp == 0 ? load_operands(params, pipeline) : load_terms(params, terms);
    }
  }

 private:
  static int resident_clusters(const Device& device) {
    return std::max(device.multiprocessors / kClusterSize, 1);
  }

  static __device__ auto& stages() {
    return shared_object<typename Mainloop::TensorStorage>(dynamic_shared_address());
  }
  static __device__ int steps(const Params& params) {
    return cutlass::ceil_div(cute::get<2>(params.shape), kDepth);
  }

  // Where the block's tile number `item` is, in tiles. False if it has no such tile.
  static __device__ bool find_tile(const Params& params, int item, int2& tile) {
    const int index = blockIdx.x + item * gridDim.x;
    if ((kSwapped && item > 0) || index >= params.down * params.across) return false;
    tile = tile_in_bands<kSwapped ? 1 : 16>(index, params.down, params.across);
    tile.y = tile.y * kClusterSize + blockIdx.y;
    return true;
  }

  static __device__ void load_operands(const Params& params, Pipeline pipeline) {
    const auto operands = Mainloop{}.load_init(params.shape, params.mainloop);
    auto stage = cutlass::make_producer_start_state<Pipeline>();
    int2 tile;
#pragma unroll 1
    for (int item = 0; find_tile(params, item, tile); ++item) {
      Mainloop{}.load(params.mainloop, pipeline, stage, operands,
                      cute::make_coord(tile.x, tile.y, cute::_, static_cast<int>(blockIdx.z)),
                      cute::make_coord_iterator(steps(params)), steps(params), lane_index(),
                      blockIdx.y, stages());
      stage.advance(steps(params));
    }
    // The other block's consumers still arrive at this block's barriers.
    if constexpr (kClusterSize > 1) Mainloop{}.load_tail(pipeline, stage);
  }

  static __device__ void load_terms(const Params& params, TermsRing ring) {
    int2 tile;
#pragma unroll 1
    for (int item = 0; find_tile(params, item, tile); ++item) {
      const int row = tile.x * kRows, column = tile.y * kColumns;
      ring.wait_for_room(item);
      shared_object<Terms>(ring.slot(item))
          .template fetch<kTermsThreads>(params.epilogue, threadIdx.x - (kThreads - kTermsThreads),
                                         kSwapped ? column : row, kSwapped ? row : column);
      ring.full(item).arrive();
    }
  }

  static __device__ void consume(const Params& params, Pipeline pipeline, TermsRing ring) {
    using Turn = NamedBarrier<2 * kWarpgroupSize>;
    const int warp = uniform(warp_index()), turn = warp * kWarpSize / kTileThreads;
    const Output output = {dynamic_shared_address() + kOutputAt + warp * Output::kBytes};
    typename Mainloop::PipelineState stage;
    stage.advance(turn * steps(params));
    int2 tile, next;
#pragma unroll 1
    for (int item = turn; find_tile(params, item, tile); item += kTurns) {
      auto fragment =
          cute::partition_fragment_C(typename Mainloop::TiledMma{}, Extents<kRows, kColumns>{});
      cute::clear(fragment);
      if (kTurns == 2 && item > 0) Turn{1 + turn}.arrive_and_wait();
      Mainloop{}.mma(pipeline, stage, fragment, steps(params), threadIdx.x % kTileThreads, stages(),
                     params.mainloop);
      if (!find_tile(params, item + 1, next)) {
        let_next_kernel_start();
      } else if (kTurns == 2) {
        Turn{2 - turn}.arrive();
      }
      Mainloop{}.mma_tail(pipeline, stage, steps(params));
      cutlass::warpgroup_fence_operand(fragment);
      stage.advance(kTurns * steps(params));

      const auto sums = warp_sums(fragment, tile, warp % (kTileThreads / kWarpSize));
      ring.wait_for(item);
      const Terms& terms = shared_object<Terms>(ring.slot(item));
      if constexpr (kSwapped) {
        finish_swapped(params.epilogue, terms, sums, blockIdx.z);
      } else {
        output.finish(params.epilogue, params.out, sums, terms);
        ring.release(item);
      }
    }
    if constexpr (!kSwapped) Output::wait_until_read();
  }

  // Each warp has 16 rows of every wgmma.
  template <class Fragment>
  static __device__ auto warp_sums(const Fragment& fragment, int2 tile, int warp) {
    constexpr int kRowBlocks = decltype(cute::size<1>(fragment))::value;
    constexpr int kColumnBlocks = kColumns / 8;
    static_assert(decltype(cute::size<2>(fragment))::value == 1, "one wgmma spans the columns");
    WarpSums<Sum, kRowBlocks, kColumnBlocks> sums;
    sums.first_row = tile.x * kRows + 16 * warp;
    sums.row_block_step = kRows / kRowBlocks;
    sums.first_column = tile.y * kColumns;
#pragma unroll
    for (int i = 0; i < 4 * kColumnBlocks * kRowBlocks; ++i) {
      sums.blocks[i / 4 / kColumnBlocks][i / 4 % kColumnBlocks][i % 4] = fragment(i);
    }
    return sums;
  }
};

// A menu of large kernels, of which each problem gets the one that should end first. They differ
// most in how much of their last wave is idle.
template <class First, class... Others>
struct Quickest {
  static constexpr int kRows = First::kRows, kColumns = First::kColumns;
  static constexpr bool kSwapped = false;
  static constexpr double kLeastWaves = 0.25;  // Up to here, the swapped kernels are quicker.

  static void launch(Call& call, const Operand& rows, const Operand& columns,
                     const Problem& problem) {
    const double times[] = {First::time(call.device, problem),
                            Others::time(call.device, problem)...};
    constexpr decltype(&First::launch) kLaunches[] = {First::launch, Others::launch...};
    kLaunches[std::min_element(std::begin(times), std::end(times)) - times](call, rows, columns,
                                                                            problem);
  }
};

template <class Element, int kColumns, bool kFastAccum = false>
using Sm90Shared = Sm90Gemm<Element, Consumers::kSharing, Extents<128, kColumns, 128>, kFastAccum>;

// 128 x 128 is the most that one warpgroup's registers hold.
template <class Element, bool kFastAccum = false>
using Sm90InTurn = Sm90Gemm<Element, Consumers::kInTurn, Extents<128, 128, 128>, kFastAccum>;

// Decode: a deep step reads 256 bytes in a row from each channel's weights.
template <class Element>
using Sm90Swapped = Swapped<Sm90Gemm<Element, Consumers::kOne, Extents<64, 16, 256>>,
                            Sm90Gemm<Element, Consumers::kOne, Extents<64, 32, 256>>,
                            Sm90Gemm<Element, Consumers::kOne, Extents<64, 64, 128>>>;

}  // namespace llmkern::quantization

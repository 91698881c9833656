// The wgmma kernel: CUTLASS's TMA mainloop, in a block that takes tile after tile.
//
// The consumer warpgroups come first. Two of them either share each tile, 64 rows each, or take
// tiles in turn, so that one finishes its tile while the other has the tensor cores. After them,
// one warp loads the operands and the rest the epilogue's terms. The two blocks of a cluster have
// neighbouring tiles with the same rows, and each loads half of those for both.
//
// The mainloop's own loader is left unused: working out its types takes the compiler five times as
// long as all the rest of a kernel, and two boxes a step need none of that.
//
// To promote FP8 sums, a consumer runs the mainloop for one step at a time. The grid's third
// dimension has the parts of a split K.
//
// The mainloop's pipeline guards the operands' stages, and a ring the terms.
#pragma once

#include <numeric>

#include "llmkern/ptx/ring.cuh"
#include "llmkern/ptx/tma.cuh"
#include "sm90_epilogue.cuh"
#include "sm90_mainloop.cuh"

namespace llmkern::quantization {

template <class Gemm>
__global__ void __launch_bounds__(Gemm::kThreads, Gemm::kBlocks)
    sm90_gemm(const __grid_constant__ typename Gemm::Params params) {
  Gemm::run(params);
}

enum class Consumers { kOne, kSharing, kInTurn };

// A kernel with one consumer is swapped, has a block for each tile, and fits a multiprocessor
// twice.
template <class Element, Consumers kConsumers, class Tile>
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

  static constexpr bool kFp8 = !std::is_integral_v<Sum>;
  static constexpr int kThreadSums = kRows * kColumns / kTileThreads;
  static constexpr bool kCanPromote = kFp8 && kThreadSums <= 96;  // That takes two sets of sums.
  static constexpr bool kCanScale = kCanPromote && kDepth == kScaleBlock;
  using Sums = WarpSums<Sum, kThreadSums * 2 / kColumns, kColumns / 8>;

  using Terms = TileTerms<kSwapped ? kColumns : kRows, kSwapped ? kRows : kColumns>;
  using TermsRing = Ring<kTurns, sizeof(Terms)>;
  using Output = OutputRows<kColumns>;
  static constexpr int kOutputBytes = kSwapped ? 0 : kConsumerThreads / kWarpSize * Output::kBytes;
  static constexpr int kOwnBytes = kOutputBytes + TermsRing::kBytes + TermsRing::kBarrierBytes;
  static constexpr int kRoom = (LLMKERN_SHARED_BYTES + 1024) / kBlocks - 1024 - kOwnBytes;
  static constexpr int kStages = kRoom / ((kRows + kColumns) * kDepth + 2 * Mbarrier::kBytes);

  using Cluster = Extents<1, kClusterSize, 1>;
  using Mainloop =
      typename Sm90Mainloop<Element, Tile, Cluster, kTileThreads / kWarpgroupSize, kStages>::Type;
  using Pipeline = typename Mainloop::MainloopPipeline;

  // Offsets in shared memory, which begins with the stages.
  static constexpr int kOutputAt = sizeof(typename Mainloop::TensorStorage);
  static constexpr int kTermsAt = kOutputAt + kOutputBytes;
  static constexpr int kPipelineAt = kOutputAt + kOwnBytes;
  static constexpr int kSharedBytes = kPipelineAt + sizeof(typename Mainloop::PipelineStorage);

  struct Params {
    CUtensorMap rows, columns, out;
    int down, across;  // The clusters' tiles along the rows and the columns.
    int steps;         // In each part of K.
    bool promotes;
    Epilogue epilogue;
    BlockScales blocks;
  };

  static bool takes(const Problem& problem) {
    return has_tile<Sm90Gemm>(problem) && (kCanPromote || !problem.promotes) &&
           (kCanScale || !problem.blocks.steps);
  }

  static void launch(Call& call, const Operand& rows, const Operand& columns,
                     const Problem& problem) {
    const Params params = {operand_map(rows, problem.depth, kRows / kClusterSize),
                           operand_map(columns, problem.depth, kColumns),
                           kSwapped ? CUtensorMap{} : Output::map(problem.epilogue),
                           static_cast<int>(tiles_along(rows.rows, kRows)),
                           static_cast<int>(tiles_along(columns.rows, kColumns * kClusterSize)),
                           problem.steps_per_split(kDepth),
                           problem.promotes,
                           problem.epilogue,
                           problem.blocks};
    int clusters = params.down * params.across;
    if (!kSwapped) clusters = resident_clusters(call.device, kClusterSize, clusters, problem);
    Launch launch = {dim3(clusters, kClusterSize, problem.splits), kThreads, kSharedBytes,
                     dim3(1, kClusterSize)};
    launch.overlap_previous = true;
    call.launch<sm90_gemm<Sm90Gemm>>(launch, params);
  }

  __device__ static void run(const Params& params) {
    const uint32_t shared = dynamic_shared_address();
    const int warp = uniform(warp_index()) - kConsumerThreads / kWarpSize;
    const TermsRing terms = {shared + kTermsAt, shared + kTermsAt + TermsRing::kBytes};
    if (threadIdx.x == kConsumerThreads) {
      prefetch_tensor_map(params.rows);
      prefetch_tensor_map(params.columns);
    }
    if (threadIdx.x == kConsumerThreads + kWarpSize) {
      terms.initialize(kTermsThreads, kTileThreads / kWarpSize);
    }

    typename Pipeline::Params roles;
    roles.role = warp < 0 ? Pipeline::ThreadCategory::Consumer : Pipeline::ThreadCategory::Producer;
    roles.is_leader = threadIdx.x == kConsumerThreads;
    roles.num_consumers = kTileThreads;
    roles.transaction_bytes = Mainloop::TmaTransactionBytes;
    auto& barriers = shared_object<typename Mainloop::PipelineStorage>(shared + kPipelineAt);
    const Pipeline pipeline(barriers, roles, Cluster{});
    if constexpr (kClusterSize > 1) {
      cute::cluster_sync();
    } else {
      __syncthreads();
    }
    wait_for_previous_kernel();

    if (warp < 0) {
      if constexpr (!kSwapped) grow_registers<232>();
      // Made anew, without initialising the barriers: ptxas 12.4 and 12.6 would spill the first.
      consume(params, Pipeline(barriers, roles, Cluster{}, cute::false_type{}), terms);
    } else {
      if constexpr (!kSwapped) shrink_registers<40>();
      warp == 0 ? load_operands(params, pipeline) : load_terms(params, terms);
    }
  }

 private:
  static __device__ auto& stages() {
    return shared_object<typename Mainloop::TensorStorage>(dynamic_shared_address());
  }

  // Where the block's tile number `item` is, in tiles. False if it has no such tile.
  static __device__ bool find_tile(const Params& params, int item, int2& tile) {
    const int index = blockIdx.x + item * gridDim.x;
    if ((kSwapped && item > 0) || index >= params.down * params.across) return false;
    tile = tile_in_bands<kSwapped ? 1 : 16>(index, params.down, params.across);
    tile.y = tile.y * kClusterSize + blockIdx.y;
    return true;
  }

  // A stage holds each operand as panels of kPanelDepth, in which a row follows a row.
  static __device__ void load_operands(const Params& params, Pipeline pipeline) {
    if (!elect_one()) return;
    constexpr auto kHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
    constexpr int kPanels = kDepth / kPanelDepth;
    const int own_row = blockIdx.y * kRows / kClusterSize;
    auto stage = cutlass::make_producer_start_state<Pipeline>();
    int2 tile;
#pragma unroll 1
    for (int item = 0; find_tile(params, item, tile); ++item) {
#pragma unroll 1
      for (int step = 0; step < params.steps; ++step, ++stage) {
        pipeline.producer_acquire(stage);
        uint64_t* const full = pipeline.producer_get_barrier(stage);
#pragma unroll
        for (int i = 0; i < kPanels; ++i) {
          const int panel = stage.index() * kPanels + i, row = tile.x * kRows + own_row;
          const int k = (blockIdx.z * params.steps + step) * kDepth + i * kPanelDepth;
          auto* const rows = stages().smem_A.data() + (panel * kRows + own_row) * kPanelDepth;
          auto* const columns = stages().smem_B.data() + panel * kColumns * kPanelDepth;
          if constexpr (kClusterSize > 1) {
            constexpr uint16_t kBothBlocks = 0b11;
            cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&params.rows, full, kBothBlocks, kHint, rows, k,
                                                   row, 0);
          } else {
            cute::SM90_TMA_LOAD_3D::copy(&params.rows, full, kHint, rows, k, row, 0);
          }
          cute::SM90_TMA_LOAD_3D::copy(&params.columns, full, kHint, columns, k, tile.y * kColumns,
                                       0);
        }
      }
    }
    // The other block's consumers still arrive at this block's barriers.
    if constexpr (kClusterSize > 1) pipeline.producer_tail(stage);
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
    stage.advance(turn * params.steps);
    int2 tile, next;
#pragma unroll 1
    for (int item = turn; find_tile(params, item, tile); item += kTurns) {
      // Each warp has 16 rows of every wgmma.
      Sums sums = {tile.x * kRows + 16 * (warp % (kTileThreads / kWarpSize)),
                   kTileThreads / kWarpSize * 16, tile.y * kColumns};
      if (kTurns == 2 && item > 0) Turn{1 + turn}.arrive_and_wait();
      multiply(params, pipeline, stage, sums, [&] {
        if (!find_tile(params, item + 1, next)) {
          let_next_kernel_start();
        } else if (kTurns == 2) {
          Turn{2 - turn}.arrive();
        }
      });
      stage.advance(kTurns * params.steps);

      ring.wait_for(item);
      const Terms& terms = shared_object<Terms>(ring.slot(item));
      if constexpr (kSwapped) {
        finish_swapped(params.epilogue, terms, sums, blockIdx.z);
      } else {
        if (params.epilogue.partials) {
          store_partials(params.epilogue, sums, blockIdx.z);
          __syncwarp();
        } else {
          output.finish(params.epilogue, params.out, sums, terms);
        }
        ring.release(item);
      }
    }
    if constexpr (!kSwapped) Output::wait_until_read();
  }

  using Stage = typename Mainloop::PipelineState;

  // Fills `sums` from the stages of one tile. It calls `issued` once it has issued all its wgmmas.
  template <class Issued>
  static __device__ void multiply(const Params& params, Pipeline& pipeline, Stage stage, Sums& sums,
                                  Issued issued) {
    auto fragment =
        cute::partition_fragment_C(typename Mainloop::TiledMma{}, Extents<kRows, kColumns>{});
    static_assert(decltype(cute::size<2>(fragment))::value == 1, "one wgmma spans the columns");
    cute::clear(fragment);
    // The mainloop only asks for the thread's warpgroup. Uniform, that is worked out once a tile.
    const int warpgroup = kTileThreads > kWarpgroupSize ? uniform(threadIdx.x / kWarpgroupSize) : 0;
    const int thread = warpgroup * kWarpgroupSize;
    const auto& unread = reinterpret_cast<const typename Mainloop::Params&>(params);
    const auto run_steps = [&](int steps, auto meanwhile) {
      Mainloop{}.mma(pipeline, stage, fragment, steps, thread, stages(), unread);
      meanwhile();
      Mainloop{}.mma_tail(pipeline, stage, steps);
      cutlass::warpgroup_fence_operand(fragment);
    };
    constexpr int kColumnBlocks = kColumns / 8;

    // Decode waits for memory, so it has nothing to gain from not promoting.
    if constexpr (kCanPromote) {
      const auto promote = [&](auto promotion) {
#pragma unroll 1
        for (int step = 0; step < params.steps; ++step, ++stage) {
          run_steps(1, [&] { promotion.next_step(); });
#pragma unroll
          for (int i = 0; i < kThreadSums; ++i) promotion.add(sums, 0, i / 4, i % 4, fragment(i));
        }
        issued();
      };
      if (kCanScale && params.blocks.steps) {
        using Promotion = ScaledPromotion<Sums, kSwapped, std::gcd(kColumns, kScaleBlock)>;
        return promote(Promotion(params.blocks, params.epilogue, sums, blockIdx.z * params.steps));
      }
      if (kSwapped || params.promotes) return promote(PlainPromotion{});
    }
    run_steps(params.steps, issued);
#pragma unroll
    for (int i = 0; i < kThreadSums; ++i) {
      sums.blocks[i / 4 / kColumnBlocks][i / 4 % kColumnBlocks][i % 4] = fragment(i);
    }
  }
};

template <class Element, int kColumns>
using Sm90Shared = Sm90Gemm<Element, Consumers::kSharing, Extents<128, kColumns, 128>>;

// 128 x 128 is the most that one warpgroup's registers hold.
template <class Element>
using Sm90InTurn = Sm90Gemm<Element, Consumers::kInTurn, Extents<128, 128, 128>>;

// Decode. A step of 256 reads that many bytes in a row from each channel's weights.
template <class Element, int kTokens, int kDepth>
using Sm90Swapped = Sm90Gemm<Element, Consumers::kOne, Extents<64, kTokens, kDepth>>;

// The kernels of both types, and then `More`.
template <class Element, class... More>
void multiply_on_sm90(Call& call, const Problem& problem) {
  multiply<Sm90Swapped<Element, 16, 256>, Sm90Swapped<Element, 32, 256>,
           Sm90Swapped<Element, 64, 128>, Sm90InTurn<Element>, Sm90Shared<Element, 96>,
           Sm90Shared<Element, 112>, Sm90Shared<Element, 144>, Sm90Shared<Element, 160>,
           Sm90Shared<Element, 176>, Sm90Shared<Element, 192>, Sm90Shared<Element, 208>,
           Sm90Shared<Element, 224>, Sm90Shared<Element, 240>, Sm90Shared<Element, 256>, More...>(
      call, problem);
}

}  // namespace llmkern::quantization

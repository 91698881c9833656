// FlashAttention-2 on mma.sync: one block for each tile of queries.
//
// Each warp owns some of the tile's rows, from loading their queries to storing their output, so
// the softmax never crosses warps. Each also loads its share of every tile of keys and values,
// which all of them read.
//
// Shared memory holds one tile of keys and one of values. Each is refilled while the other is
// multiplied, and each of the loop's two barriers says both that one has arrived and that every
// warp is done with the other. An FP8 tile lands in a third buffer, and the warp that loaded a
// row widens it from there, just before the barrier.
//
// Most steps are plain: no mask cuts their keys, and their logits need only the scale. These have a
// loop of their own, which tests for no option and checks no row that it loads. It looks up a page
// two steps before its keys are multiplied, so that addresses are ready when a barrier opens.
#pragma once

#include "csrc/attention/fa2/tiles.h"
#include "csrc/attention/fa2/whole_tiles.cuh"
#include "csrc/attention/logits.cuh"
#include "csrc/attention/nan_values.cuh"
#include "csrc/attention/products.cuh"
#include "csrc/attention/schedule.cuh"
#include "csrc/attention/softmax.cuh"
#include "llmkern/ptx/overlap.cuh"

namespace llmkern::attention::fa2 {

// Where a KV head's keys and values begin: in page 0, or else at the sequence's first.
struct Heads {
  char *keys, *values;
  const int* pages;  // The sequence's row of the block table.
};

// What the main loop seldom needs. It is kept in shared memory, as registers are all taken.
struct alignas(16) Work {
  Mask mask;
  Logits logits;
  Span plain;  // A step is plain if its first key is among these. They end where a tile begins.
  Heads heads;

  template <class Config, int kKeys = Config::kKeys>
  static __device__ __forceinline__ Work of(const Problem& problem, const QueryTile& tile) {
    const Mask mask = Mask::of(problem, tile, Config::kRows);
    const Logits logits = Logits::of(problem, tile);
    // A step also loads the next one's keys, each of which some row must see.
    const int end = min(mask.seen_by_all.end, mask.seen.end - kKeys) / kKeys * kKeys;
    const bool any =
        !logits.need_rewriting && !problem.block_mask.data && WholeTiles<Config>::takes(problem);
    const Place first = problem.block_table ? Place{} : tile.sequence.first_key;
    return {mask,
            logits,
            {mask.seen_by_all.begin, any ? end : 0},
            {problem.k.at(first.page, first.slot, tile.kv_head),
             problem.v.at(first.page, first.slot, tile.kv_head), problem.pages_of(tile.sequence)}};
  }
};

// The tile of keys, or that of values.
template <class Config>
struct Operand {
  using Cache = typename Config::Cache;
  static constexpr int kChunks = Config::kHeadDim / 8;
  static constexpr int kWarpKeys = Config::kWarpKeys;

  const Problem& problem;
  const Mask& mask;
  const Rows& source;
  SharedTile<kChunks> tile;

  // `place` is that of the warp's first key.
  __device__ __forceinline__ KeyRows rows(KeyTile keys, Place place) const {
    return KeyRows::of(problem, source, mask, keys.key + warp_index() * kWarpKeys, place);
  }

  __device__ __forceinline__ void load_async(const KeyRows& rows) const {
    landing().template load_keys<kWarpKeys, Cache>(problem, rows);
    commit_copies();
  }

  __device__ __forceinline__ void await() const {
    wait_for_copies<0>();
    if constexpr (Config::kWidens) widen();
    __syncthreads();
  }

 private:
  __device__ __forceinline__ auto landing() const {
    const uint32_t base =
        Config::kWidens ? dynamic_shared_address() + Config::kLandingAt : tile.base;
    return SharedTile<kChunks * Cache::kBytes / 2>{base}.from(warp_index() * kWarpKeys);
  }

  // Each lane makes one chunk of a row at a time, from half of one.
  __device__ __forceinline__ void widen() const {
    constexpr int kLanes = kChunks < 16 ? kChunks : 16;
    const int lane_row = lane_index() / kLanes, lane_chunk = lane_index() % kLanes;
    const auto widen_four = [](uint32_t quad) {
      // Swapping the middle bytes makes the pairs come out in order.
      return Cache::template widen<typename Config::Element>(__byte_perm(quad, 0, 0x3120));
    };
    __syncwarp();
#pragma unroll
    for (int row = 0; row < kWarpKeys; row += kWarpSize / kLanes) {
#pragma unroll
      for (int chunk = 0; chunk < kChunks; chunk += kLanes) {
        const uint2 bytes = load_shared<uint2>(
            landing().address(row, lane_row, chunk / 2, lane_chunk / 2) + lane_chunk % 2 * 8);
        const uint2 low = widen_four(bytes.x), high = widen_four(bytes.y);
        const auto target = tile.from(warp_index() * kWarpKeys);
        store_shared(target.address(row, lane_row, chunk, lane_chunk % 8) + lane_chunk / 8 * 1024,
                     uint4{low.x, low.y, high.x, high.y});
      }
    }
  }
};

// Normalises the warp's rows, and stores them through `staging` in pieces of 16 bytes.
template <class Element, int kRowTiles, int kHeadDim>
__device__ __forceinline__ void store_output(const Problem& problem, const QueryTile& tile,
                                             int warp_row, const Softmax<kRowTiles>& softmax,
                                             Accumulator<kRowTiles, kHeadDim>& output,
                                             SharedTile<kHeadDim / 8> staging) {
#pragma unroll
  for (int r = 0; r < output.kThreadRows; ++r) {
    const int row = warp_row + output.row(r);
    const Normalizer normalizer = Normalizer::of(problem, tile, row, softmax.mass(r));
    if (output.first_column() == 0 && tile.has(problem, row)) {
      normalizer.store_lse(problem, tile, row);
    }
    output.scale_row(r, normalizer.factor);
  }
  staging.template store_rows<Element>(output, problem.head_dim / 8, [&](int row, int lane_row) {
    row += warp_row + lane_row;
    return GlobalRow{tile.address(problem, problem.out, row), tile.has(problem, row)};
  });
}

// For calls without attn_mask and dropout. See ../extras.cuh.
struct NoExtras {};

template <class Config, class Extras = NoExtras>
__global__ void __launch_bounds__(Config::kWarps* kWarpSize, Config::kResidentBlocks)
    fa2_kernel(const __grid_constant__ Problem problem,
               const __grid_constant__ Schedule<Config::kRows> schedule,
               const __grid_constant__ Extras extras) {
  using Element = typename Config::Element;
  constexpr bool kExtras = !std::is_same_v<Extras, NoExtras>;
  using Tile = SharedTile<Config::kHeadDim / 8>;
  constexpr int kRowTiles = Config::kWarpRows / 16;
  constexpr int kKeys = Config::kKeys, kThreads = Config::kWarps * kWarpSize;
  static_assert(Config::kWorkAt + sizeof(Work) <= Config::kSharedBytes);

  const uint32_t shared = dynamic_shared_address();
  const int warp_row = warp_index() * Config::kWarpRows;
  const Tile queries = Tile{shared + Config::kQueriesAt}.from(warp_row);
  Work& work = shared_object<Work>(shared + Config::kWorkAt);
  if (problem.is_mixed()) let_next_kernel_start();
  bool bad;
  {
    QueryTile tile;
    if (!schedule.find(problem, blockIdx.x, tile)) return;
    queries.template load_queries<Config::kWarpRows>(problem, tile, warp_row);
    commit_copies();
    if (threadIdx.x == 0) {
      work = Work::of<Config>(problem, tile);
      if constexpr (kExtras) work.logits.need_rewriting |= extras.bias.exists();
    }
    bad = __syncthreads_or(tile.sequence.bad || lacks_pages<kThreads>(problem, tile.sequence));
  }
  if (bad && threadIdx.x == 0) work.plain = {};  // Plain steps would not check its pages.
  const Mask& mask = work.mask;
  const Operand<Config> keys = {problem, mask, problem.k, {shared}};
  const Operand<Config> values = {problem, mask, problem.v, {shared + Config::kValuesAt}};
  const auto locate = [&](KeyTile tile) {
    return problem.locate(mask.tile.sequence, tile.key + warp_index() * Config::kWarpKeys);
  };

  KeyTile tile = mask.first<kKeys>(problem);
  Place place = locate(tile);
  keys.load_async(keys.rows(tile, place));
  wait_for_copies<1>();
  __syncthreads();

  uint4 held[Config::kHeadDim / 16][kRowTiles];
#pragma unroll
  for (int i = 0; i < Config::kHeldSteps * kRowTiles; ++i) {
    const int step = i / kRowTiles, row_tile = i % kRowTiles;
    held[step][row_tile] = load_matrices(queries.down(16 * row_tile, step));
  }
  // meanwhile() runs behind the first products, where the tensor cores leave the warp idle.
  const auto multiply_queries = [&](auto own_queries, auto own_keys, auto meanwhile) {
    const auto query = [&](int row_tile, int step) {
      if (step == Config::kCopyStep && row_tile == 0) meanwhile();
      return step < Config::kHeldSteps ? held[step][row_tile]
                                       : load_matrices(own_queries.down(16 * row_tile, step));
    };
    return multiply_keys<Element, Element, kRowTiles, kKeys>(query, own_keys);
  };

  Accumulator<kRowTiles, Config::kHeadDim> output = {};
  Softmax<kRowTiles> softmax(work.logits.softmax_scale(), bad);
  const auto rescale = [&](int r, float factor) { output.scale_row(r, factor); };

  const auto take_plain_steps = [&] {
    if (tile.key < work.plain.begin || tile.key >= work.plain.end) return;
    WholeTiles<Config> whole(problem, keys.tile, tile.key);
    const auto own_keys = held_across(keys.tile), own_values = held_down(values.tile);
    const auto own_queries = Config::kQueriesInRegisters ? own_values : held_down(queries);
    const std::conditional_t<Config::kShortSteps, Heads, const Heads&> heads = work.heads;
    whole.step(heads.pages);
    char *next_keys, *next_values = whole.find(heads.values, problem.v);
    whole.step(heads.pages);
    const auto refill_keys = [&] {
      values.await();
      whole.load_async(0, next_keys, problem.k);
    };
    int left = work.plain.end - tile.key;
#pragma unroll 1
    do {
      left -= kKeys;
      keys.await();
      auto scores = multiply_queries(own_queries, own_keys, [&] {
        whole.load_async(Config::kValuesAt, next_values, problem.v);
        next_keys = whole.find(heads.keys, problem.k);
        next_values = whole.find(heads.values, problem.v);
        if constexpr (Config::kLooksUpEarly) whole.step(heads.pages, left);
      });
      if constexpr (!Config::kShortSteps) refill_keys();
      softmax.template update<Config::kEarlyScores>(scores, rescale);
      if constexpr (Config::kShortSteps) refill_keys();
      if constexpr (!Config::kLooksUpEarly) whole.step(heads.pages, left);
      add_values<Element, Element>(output, scores, own_values);
    } while (left);
    tile.key = work.plain.end;
    place = locate(tile);
    tile.cut = mask.cuts<kKeys>(tile.key);
  };

  while (mask.has(tile)) {
    if constexpr (!kExtras && Config::kPlainLoop) take_plain_steps();

    // The next tile's page is looked up now, so that its loads won't have to wait for that.
    const KeyTile next = mask.after<kKeys>(problem, tile);
    const Place next_place = locate(next);

    const KeyRows value_rows = values.rows(tile, place);
    keys.await();
    values.load_async(value_rows);
    auto scores = multiply_queries(queries, keys.tile, [] {});

    const KeyRows key_rows = keys.rows(next, next_place);
    const bool rewrite = work.logits.need_rewriting;
    values.await();
    keys.load_async(key_rows);  // After the last tile, this reads nothing.
    if (__builtin_expect(rewrite, 0))
      work.logits.rewrite(problem, mask.tile, scores, warp_row, tile.key);
    if constexpr (kExtras) extras.bias.template add<Element>(mask.tile, scores, warp_row, tile.key);
    if (__builtin_expect(tile.cut, 0)) {
      mask.apply(problem, scores, warp_row, tile.key);
      if constexpr (Config::kWidens) {
        confine_nan<kThreads, kKeys>(problem, mask, values.tile, tile.key, warp_row, output);
      }
    }
    softmax.update(scores, rescale);
    if constexpr (kExtras) extras.dropout.apply(problem, mask.tile, scores, warp_row, tile.key);
    add_values<Element, Element>(output, scores, values.tile);

    tile = next;
    place = next_place;
  }

  // The output leaves by way of the queries' place, which may be the values' too.
  wait_for_copies<0>();
  if constexpr (Config::kQueriesInRegisters) {
    __syncthreads();
  }
  if constexpr (kExtras) {
#pragma unroll
    for (int r = 0; r < output.kThreadRows; ++r) output.scale_row(r, extras.dropout.gain);
  }
  store_output<Element>(problem, mask.tile, warp_row, softmax, output, queries);
}

}  // namespace llmkern::attention::fa2

// Which keys a query sees.
//
// A query's position is its index plus keys - queries, so the last one lines up with the last key.
// It sees its window around that position. A bidirectional range that holds it moves the window's
// right bound out to the range's end. That is one span, whose ends never move back from one query
// to the next. A block mask then hides parts of that span.
#pragma once

#include "csrc/attention/accumulator.cuh"
#include "csrc/attention/problem.cuh"
#include "llmkern/ptx/math.cuh"

namespace llmkern::attention {

__device__ __forceinline__ int position(const Sequence& sequence, int token) {
  return min(token, sequence.queries - 1) + sequence.keys - sequence.queries;
}

__device__ __forceinline__ Span visible_keys(const Problem& problem, const Sequence& sequence,
                                             int token) {
  const int at = position(sequence, token);
  Span span = {at - problem.window_left, at + problem.window_right + 1};
#pragma unroll 1
  for (int i = 0; i < problem.range_count; ++i) {
    const int* range = problem.ranges + 2 * (int64_t{sequence.index} * problem.range_count + i);
    const int begin = __ldg(range), end = __ldg(range + 1);
    if (begin <= at && at < end) span.end = max(span.end, end);
  }
  return {max(span.begin, 0), min(span.end, sequence.keys)};
}

// Whether the block table has a page outside the cache for some of `keys`. Pages before the first
// query's window and past the length don't count. The kThreads threads each look at some pages.
template <int kThreads>
__device__ __forceinline__ bool lacks_pages(const Problem& problem, const Sequence& sequence,
                                            Span keys = {0, kUnbounded}) {
  if (!problem.block_table) return false;
  const int begin = max(position(sequence, 0) - problem.window_left, keys.begin);
  const int end = min(sequence.keys, keys.end);
  if (begin >= end) return false;
  const int* table = problem.pages_of(sequence);
  const int last = problem.page_size.quotient(end - 1);
  uint32_t highest = 0;  // A negative page is very high.
  int entry = problem.page_size.quotient(begin) + threadIdx.x % kThreads;
  if (entry > last) return false;
#pragma unroll 4
  for (; entry <= last; entry += kThreads) highest = max(highest, __ldg(table + entry));
  return !problem.holds({static_cast<int>(highest), 0});
}

struct KeyTile {
  int key;  // Its first.
  int cut;  // Whether some row must not see some of its keys.
};

// A block mask's blocks are whole runs of this many keys.
inline constexpr int kMaskRunKeys = 64;

// What a block mask leaves of 32 runs in a row, with a bit for each.
struct Survey {
  uint32_t wanted;  // By some row.
  uint32_t whole;   // By all rows.

  // The first that is wanted, where the runs begin at `key`.
  __device__ __forceinline__ KeyTile first(int key) const {
    const int run = __ffs(wanted) - 1;
    return {key + run * kMaskRunKeys, !(whole >> run & 1)};
  }
};

// A query tile and the keys that it sees. It is plain data, so it can live in shared memory.
struct alignas(16) Mask {
  Span seen;         // By some row. No other key may be read: its slot can hold NaN.
  Span seen_by_all;  // But for the block mask.
  QueryTile tile;
  int rows;

  static __device__ __forceinline__ Mask of(const Problem& problem, const QueryTile& tile,
                                            int rows) {
    const Span top = visible_keys(problem, tile.sequence, tile.token(problem, 0));
    const Span bottom = visible_keys(problem, tile.sequence, tile.token(problem, rows - 1));
    return {{top.begin, max(bottom.end, top.begin)}, {bottom.begin, top.end}, tile, rows};
  }

  // The same for only some of the keys. Their bounds must not fall inside a tile of keys.
  __device__ __forceinline__ Mask within(Span keys) const {
    const int begin = max(seen.begin, keys.begin);
    return {{begin, max(min(seen.end, keys.end), begin)}, seen_by_all, tile, rows};
  }

  // The tiles of kKeys keys that some row sees, in order: from `first`, by `after`, while `has`.
  // With a block mask kKeys must divide its size, and the whole warp must call these together.
  template <int kKeys>
  __device__ __forceinline__ KeyTile first(const Problem& problem) const {
    return seek<kKeys>(problem, seen.begin < seen.end ? seen.begin / kKeys * kKeys : kUnbounded);
  }
  template <int kKeys>
  __device__ __forceinline__ KeyTile after(const Problem& problem, KeyTile keys) const {
    return seek<kKeys>(problem, keys.key + kKeys);
  }
  __device__ __forceinline__ bool has(KeyTile keys) const { return keys.key < seen.end; }

  // Whether some row must not see some of the kKeys keys from `key` on, the block mask aside.
  template <int kKeys>
  __device__ __forceinline__ bool cuts(int key) const {
    const Span whole = seen_by_all;
    return (key < whole.begin) | (key + kKeys > whole.end);
  }

  // Of the runs from `key` on, one in each lane. The whole warp must call it.
  static constexpr int kSurveyKeys = kWarpSize * kMaskRunKeys;
  __device__ __forceinline__ Survey survey(const Problem& problem, int key) const {
    const int own = key + lane_index() * kMaskRunKeys;
    const int column = problem.block_mask.size.quotient(own);
    const int heads = problem.block_mask.head_stride ? problem.pack.value : 1;
    const int bottom = block_row(problem, tile.token(problem, rows - 1));
    bool some = false, all = true;
#pragma unroll 1
    for (int row = block_row(problem, tile.token(problem, 0)); row <= bottom; ++row) {
#pragma unroll 1
      for (int head = 0; head < heads; ++head) {
        const bool sees = sees_block(problem, tile.first_head + head, row, column);
        some |= sees;
        all &= sees;
      }
    }
    return {__ballot_sync(kAllLanes, some && own < seen.end), __ballot_sync(kAllLanes, all)};
  }

  // The keys that a row sees, as far as they lie in the same block of a block mask as `key`.
  __device__ __forceinline__ Span of_row(const Problem& problem, int row, int key) const {
    const int token = tile.token(problem, row);
    Span span = visible_keys(problem, tile.sequence, token);
    if (problem.block_mask.data &&
        !sees_block(problem, tile.head(problem, row), block_row(problem, token),
                    problem.block_mask.size.quotient(key))) {
      span.end = 0;
    }
    return span;
  }

  // Sets hidden scores to -inf. The warp's begin at row `warp_row` of the tile, and at `key`.
  template <int kRowTiles, int kKeys>
  __device__ __forceinline__ void apply(const Problem& problem,
                                        Accumulator<kRowTiles, kKeys>& scores, int warp_row,
                                        int key) const {
#pragma unroll
    for (int r = 0; r < scores.kThreadRows; ++r) {
      const Span span = of_row(problem, warp_row + scores.row(r), key);
      const int begin = span.begin - key - scores.first_column();
      const int end = span.end - key - scores.first_column();
#pragma unroll
      for (int c = 0; c < scores.kThreadColumns; ++c) {
        const int offset = scores.column_offset(c);
        if (offset < begin || offset >= end) scores.at(r, c) = -kInfinity;
      }
    }
  }

 private:
  template <int kKeys>
  __device__ __forceinline__ KeyTile seek(const Problem& problem, int key) const {
    KeyTile keys = {key, false};
    if (__builtin_expect(problem.block_mask.data != nullptr, 0))
      keys = skip_hidden_blocks(problem, key);
    keys.cut |= cuts<kKeys>(keys.key);
    return keys;
  }

  __device__ __forceinline__ KeyTile skip_hidden_blocks(const Problem& problem, int key) const {
#pragma unroll 1
    for (int from = key / kMaskRunKeys * kMaskRunKeys; from < seen.end; from += kSurveyKeys) {
      if (const Survey runs = survey(problem, from); runs.wanted) {
        const KeyTile run = runs.first(from);
        return {max(key, run.key), run.cut};
      }
    }
    return {kUnbounded, false};
  }

  // Where queries outnumber keys, positions begin below 0, so their indices stand in.
  __device__ __forceinline__ int block_row(const Problem& problem, int token) const {
    const Sequence& sequence = tile.sequence;
    return problem.block_mask.size.quotient(
        max(position(sequence, token), min(token, sequence.queries - 1)));
  }

  __device__ __forceinline__ bool sees_block(const Problem& problem, uint32_t head, uint32_t row,
                                             uint32_t column) const {
    const BlockMask& mask = problem.block_mask;
    const uint32_t batch = tile.sequence.index;
    return row < mask.rows && column < mask.columns &&
           __ldg(reinterpret_cast<const uint8_t*>(mask.data) + batch * mask.batch_stride +
                 head * mask.head_stride + row * mask.row_stride + column * mask.column_stride);
  }
};

}  // namespace llmkern::attention

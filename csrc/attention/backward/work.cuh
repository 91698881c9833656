// What a block of the backward kernel works on, and which queries it visits for a tile of keys.
#pragma once

#include "csrc/attention/backward/pass.cuh"
#include "csrc/attention/logits.cuh"

namespace llmkern::attention::backward {

// The first of `count` numbers from 0 for which `holds` is true, as it is for all later ones, or
// else `count`. The whole warp calls it, and each round probes 32 of the candidates.
template <class Predicate>
__device__ __forceinline__ int first_that(int count, Predicate holds) {
  int begin = 0, end = count;
  while (begin < end) {
    const int step = ceil_div(end - begin, kWarpSize);
    const int probe = begin + (lane_index() + 1) * step - 1;
    begin += step * __popc(__ballot_sync(kAllLanes, probe < end && !holds(probe)));
    end = min(end, begin + step - 1);
  }
  return begin;
}

// It is kept in shared memory, as registers are all taken.
struct alignas(16) Work {
  Mask mask;  // Its tile is the whole sequence, for one head. So a row is a token.
  // The queries from the first bound to the last see some of the keys, and those between the other
  // two see all. The first two come from where their spans end, and the others where they begin.
  int bounds[4];
  Logits logits;
  float alibi_slope;

  // Where the sequence's first query has its rows of Q and dO, its terms and its sums.
  struct alignas(16) Source {
    char* first;
    int64_t stride;
  } sources[2];
  const RowTerms* terms;
  float* dq_sums;

  static __device__ __forceinline__ Work of(const Pass& pass, int column, int split) {
    const Problem& problem = pass.problem;
    const int head = pass.heads.remainder(column);
    const Sequence sequence = problem.sequence(pass.heads.quotient(column));
    const QueryTile tile = {sequence, 0, head, problem.group.quotient(head)};
    const auto source = [&](const Rows& rows) {
      return Source{tile.address(problem, rows, 0), rows.token_stride};
    };
    Logits logits = Logits::of(problem, tile);
    logits.need_rewriting |= pass.extras.bias.exists();
    const int64_t slot = pass.first_slot(sequence, head);
    return {Mask::of(problem, tile, max(sequence.queries, 1)),
            {},
            logits,
            problem.alibi_slopes.at(sequence.index, head, 0),
            {source(problem.q), source(pass.dout)},
            pass.terms + slot,
            pass.sums_of(pass.copies > 1 ? split : 0, slot)};
  }

  // Each of four warps finds one bound, for the kKeys keys from `key` on.
  template <int kKeys>
  __device__ __forceinline__ void find_bound(const Problem& problem, int key) {
    const int which = warp_index();
    if (which >= 4) return;
    const Sequence& sequence = mask.tile.sequence;
    const int passed = which % 2 ? key + kKeys - 1 : key;
    const int bound = first_that(sequence.queries, [&](int token) {
      const Span span = visible_keys(problem, sequence, token);
      return (which < 2 ? span.end : span.begin) > passed;
    });
    if (lane_index() == 0) bounds[which] = bound;
  }

  // A tile of queries goes by its first token.
  __device__ __forceinline__ bool has(int token) const { return token < bounds[3]; }

  // The first tile from `token` on that a block mask leaves. The whole warp must call it.
  template <int kQueries, int kKeys>
  __device__ __forceinline__ int seek(const Problem& problem, int token, int key) const {
    if (__builtin_expect(problem.block_mask.data != nullptr, 0)) {
      constexpr uint32_t kRuns = (1 << ceil_div(kKeys, kMaskRunKeys)) - 1;
      Mask part = mask;
      part.rows = kQueries;
#pragma unroll 1
      for (; has(token); token += kQueries) {
        part.tile.first_row = token;
        if (part.survey(problem, key).wanted & kRuns) break;
      }
    }
    return token;
  }

  // Whether some query of the tile may have to be kept from some of the keys. Rows past the
  // sequence's end need not: their lse gives them no weight.
  template <int kQueries>
  __device__ __forceinline__ bool cuts(const Problem& problem, int token) const {
    const int end = min(token + kQueries, mask.rows);
    return (problem.block_mask.data != nullptr) | (token < bounds[1]) | (end > bounds[2]);
  }
};

}  // namespace llmkern::attention::backward

// Copying and reading tiles of keys or values whose rows all exist, in few instructions: all that
// is particular to a lane is worked out once.
#pragma once

#include "csrc/attention/shared_tile.cuh"

namespace llmkern::attention::fa2 {

// A SharedTile for one way of taking the lanes, with each lane's addresses held in registers.
template <int kChunks>
class HeldTile {
 public:
  static constexpr int kRowBytes = SharedTile<kChunks>::kRowBytes;

  // first(chunk) gives the lane's address for row 0 and the first chunk of a panel.
  template <class First>
  __device__ __forceinline__ explicit HeldTile(First first)
      : full_(in_register(first(0))),
        narrow_(kChunks % 8 ? in_register(first(kChunks / 8 * 8) - kChunks / 8 * 1024) : 0) {}

  __device__ __forceinline__ uint32_t at(int row, int chunk) const {
    return SharedTile<kChunks>::moved(chunk / 8 < kChunks / 8 ? full_ : narrow_, row, chunk);
  }
  __device__ __forceinline__ uint32_t down(int row, int step) const { return at(row, 2 * step); }
  __device__ __forceinline__ uint32_t across(int row, int step) const { return at(row, 2 * step); }

 private:
  uint32_t full_, narrow_;  // For panels of 8 chunks, and for a last one of fewer.
};

template <int kChunks>
__device__ __forceinline__ HeldTile<kChunks> held_down(SharedTile<kChunks> tile) {
  return HeldTile<kChunks>([&](int chunk) { return tile.down(0, chunk / 2); });
}
template <int kChunks>
__device__ __forceinline__ HeldTile<kChunks> held_across(SharedTile<kChunks> tile) {
  return HeldTile<kChunks>([&](int chunk) { return tile.across(0, chunk / 2); });
}

// Steps through a sequence's tiles. Its copies take the lanes as SharedTile::walk does, but strides
// have 32 bits, and only a row's last panel is checked against the head size.
template <class Config>
class WholeTiles {
  static constexpr int kChunks = Config::kHeadDim / 8;
  static constexpr int kNarrow = kChunks % 8;               // The width of a narrow last panel.
  static constexpr int kLastPanel = (kChunks - 1) / 8 * 8;  // Its first chunk.

 public:
  // Whether it can copy this call's keys and values.
  static __device__ __forceinline__ bool takes(const Problem& problem) {
    const int64_t tokens = problem.k.token_stride | problem.v.token_stride;
    const int64_t pages = problem.block_table ? problem.k.batch_stride | problem.v.batch_stride : 0;
    return (tokens | pages) >> 32 == 0 && problem.head_dim >= 8 * kLastPanel;
  }

  // `tile` is the first in shared memory. The first step leads to the tile at `key`.
  __device__ __forceinline__ WholeTiles(const Problem& problem, SharedTile<kChunks> tile, int key)
      : problem_(problem),
        key_(
            in_register(key - Config::kKeys + warp_index() * Config::kWarpKeys + lane_index() / 8)),
        feature_(in_register(lane_index() % 8 * 8)),
        target_([&](int chunk) {
          const int width = min(kChunks - chunk, 8);
          return tile.from(warp_index() * Config::kWarpKeys)
              .address(0, lane_index() / width, chunk, lane_index() % width);
        }) {
    if constexpr (kNarrow > 0) {
      rows_to_narrow_ = in_register(lane_index() / kNarrow - lane_index() / 8);
      features_to_narrow_ =
          in_register(8 * (kLastPanel + lane_index() % kNarrow - lane_index() % 8));
    }
  }

  // Moves on to the next tile, whose page is looked up only if it `exists`. Without a block table,
  // the sequence is page 0.
  __device__ __forceinline__ void step(const int* pages, bool exists = true) {
    key_ += Config::kKeys;
    const int entry = problem_.page_size.quotient(key_);
    if (problem_.block_table && exists) place_.page = __ldg(pages + entry);
    place_.slot = key_ - entry * problem_.page_size.value;
  }

  // The lane's first bytes of this tile. `origin` is the KV head's row in page 0 of `source`.
  __device__ __forceinline__ char* find(char* origin, const Rows& source) const {
    char* in_page = advance(advance(origin, feature_, 2), place_.slot, source.token_stride);
    return advance(in_page, place_.page, source.batch_stride);
  }

  // Starts copying from what `find` gave to the tile that is `offset` bytes after the first.
  __device__ __forceinline__ void load_async(int offset, char* first, const Rows& source) const {
    const auto down = [&](int rows) {
      return rows ? advance(first, rows, source.token_stride) : first;
    };
#pragma unroll
    for (int row = 0; row < Config::kWarpKeys; row += kWarpSize / 8) {
      char* own = down(row);
#pragma unroll
      for (int chunk = 0; chunk < kChunks - kNarrow; chunk += 8) {
        copy_async(target_.at(row, chunk) + offset, own + 16 * chunk,
                   chunk < kLastPanel || feature_ + 8 * chunk < problem_.head_dim);
      }
    }
    if constexpr (kNarrow > 0) {
      first = advance(advance(first, features_to_narrow_, 2), rows_to_narrow_, source.token_stride);
#pragma unroll
      for (int row = 0; row < Config::kWarpKeys; row += kWarpSize / kNarrow) {
        copy_async(target_.at(row, kLastPanel) + offset, down(row),
                   feature_ + features_to_narrow_ < problem_.head_dim);
      }
    }
    commit_copies();
  }

 private:
  const Problem& problem_;
  int key_;  // The lane's first in this tile, and where that is.
  Place place_ = {};
  const int feature_;  // The lane's first in a row.
  const HeldTile<kChunks> target_;
  int rows_to_narrow_, features_to_narrow_;  // From there to the lane's chunk in a narrow panel.
};

}  // namespace llmkern::attention::fa2

// The tiles of the FA2 kernel.
#pragma once

#include <algorithm>

#include "csrc/attention/dispatch.h"

namespace llmkern::attention::fa2 {

// Every warp reads all of a tile's keys and values from shared memory, whose bandwidth is as
// scarce as the tensor cores. So wide tiles, of 128 rows, are faster wherever they fill the GPU.
// Narrow ones have 64 rows, and fit the 99 KiB of sm86, sm89 and sm120 several times.
struct Tile {
  int head_dim;  // Smaller heads are padded with zeros.
  bool wide;
  int warps;
  int keys;
  int held_features;  // Of the queries, in registers. The rest are read again for every tile.
  int blocks;         // For each multiprocessor, which sets the budget of registers.
  int early_scores;   // For Softmax::update in the plain loop, by `llmkern inspect`'s stall counts.
};

// Each holds as much of its queries as it can without spilling.
inline constexpr Tile kTiles[] = {
    {64, true, 4, 64, 64, 2, 8},
    {64, false, 4, 64, 64, 3, 3},
    {80, true, 4, 64, 32, 2, 4},
    {80, false, 4, 64, 80, 3, 4},
    {96, true, 4, 64, 0, 2, 4},
    {96, false, 4, 64, 96, 3, 4},
    {128, true, 4, 64, 0, 2, 3},
    {128, false, 4, 64, 96, 3, 4},
    // From here a warp cannot hold 32 rows of output, so width has to come from more warps.
    {192, true, 8, 64, 192, 1, 4},
    {192, false, 4, 64, 192, 2, 4},
    {256, true, 8, 64, 128, 1, 4},
    {256, false, 4, 32, 256, 2, 4},
};

// Widening an FP8 cache takes registers too, which these tiles make room for.
inline constexpr Tile kFp8Tiles[] = {
    {128, true, 4, 32, 0, 2, 0},
    {128, false, 4, 64, 128, 2, 0},
    {256, true, 8, 64, 0, 1, 0},
    {256, false, 4, 32, 192, 2, 0},
};

constexpr Tile tile_for(int head_dim, bool wide, bool fp8) {
  for (const Tile& tile : kFp8Tiles) {
    if (fp8 && tile.head_dim == head_dim && tile.wide == wide) return tile;
  }
  for (const Tile& tile : kTiles) {
    if (tile.head_dim == head_dim && tile.wide == wide) return tile;
  }
  return {};
}

template <class ElementType, class CacheType, int kDim, bool kWide>
struct Config {
  using Element = ElementType;
  using Cache = CacheType;
  static constexpr bool kWidens = Cache::kBytes < Element::kBytes;
  static constexpr Tile kTile = tile_for(kDim, kWide, kWidens);
  static constexpr int kHeadDim = kDim;
  static constexpr int kWarps = kTile.warps;
  static constexpr int kKeys = kTile.keys;
  static constexpr int kBlocks = kTile.blocks;
  static constexpr int kHeldSteps = kTile.held_features / 16;
  static constexpr bool kQueriesInRegisters = kTile.held_features == kHeadDim;
  static constexpr int kRows = kWide ? 128 : 64;
  static constexpr int kWarpRows = kRows / kWarps;
  static constexpr int kWarpKeys = kKeys / kWarps;
  static_assert(kWarpKeys % 8 == 0, "a SharedTile can only be divided every 8 rows");

  // Whether plain steps have their own loop. For the SMs that have FA4, ptxas would spill in it.
  static constexpr bool kPlainLoop = !kWidens && (LLMKERN_SM < 100 || LLMKERN_SM >= 120);

  // In that loop, the values' copies start after a fifth of Q K^T.
  static constexpr int kCopyStep = (kHeadDim / 16 + 1) / 5;
  static constexpr int kEarlyScores =
      LLMKERN_SM == 90 && kHeadDim == 128 && kWide ? 1 : kTile.early_scores;  // More would spill.

  // Half as many keys leave half the time to read the block table, so that starts sooner.
  static constexpr bool kLooksUpEarly = kKeys == 32;

  // The smallest tile has registers to spare. ptxas would load all its keys into them and wait for
  // the values before any product, so that wait comes after the maxima. Its Heads take the rest.
  static constexpr bool kShortSteps = kHeadDim == 64 && !kWide;

  // Offsets in shared memory. Queries that move on to registers arrive where the values will.
  static constexpr int kKeyBytes = kKeys * kHeadDim * Element::kBytes;
  static constexpr int kValuesAt = kKeyBytes;
  static constexpr int kQueriesAt = kQueriesInRegisters ? kValuesAt : kValuesAt + kKeyBytes;
  static constexpr int kLandingAt = kQueriesAt + kRows * kHeadDim * Element::kBytes;
  static constexpr int kWorkAt = kLandingAt + (kWidens ? kKeyBytes / 2 : 0);
  static constexpr int kSharedBytes = kWorkAt + 128;

  // Where fewer blocks fit, each may have more registers.
  static constexpr int kResidentBlocks =
      std::min(kBlocks, blocks_that_fit(kMostSharedBytes, kSharedBytes));
};

}  // namespace llmkern::attention::fa2

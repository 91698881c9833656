// The tiles of the backward kernel.
#pragma once

#include "csrc/attention/dispatch.h"

namespace llmkern::attention::backward {

// A warp keeps the gradient of its keys or values in registers, which hold 32 rows of up to 128
// features, or 16 of up to 256. Shared memory limits the rest.
struct Tile {
  int head_dim;  // Smaller heads are padded with zeros.
  int pairs;     // Of warps.
  int queries;
  int stages;         // With 2, the next queries arrive during all products, and not just the last.
  int held_features;  // Of the keys and values, in registers. The rest are read for every tile.
};

// At head size 128, the ptxas of CUDA 12.2 spills with more on sm80.
inline constexpr int kQueries128 = CUDART_VERSION < 12030 && LLMKERN_SM < 90 ? 32 : 64;

// For each head size, the fastest come first. The last fits the 99 KiB of sm86, sm89 and sm120.
inline constexpr Tile kTiles[] = {
    {64, 4, 64, 2, 64},                                                   //
    {96, 4, 64, 2, 0},           {96, 2, 64, 2, 0},                       //
    {128, 4, kQueries128, 2, 0}, {128, 4, 32, 1, 0},                      //
    {192, 4, 64, 2, 0},          {192, 4, 32, 1, 0},                      //
    {256, 4, 64, 2, 0},          {256, 4, 64, 1, 0}, {256, 2, 32, 1, 0},  //
};

template <class ElementType, int kTileIndex>
struct Config {
  using Element = ElementType;
  static constexpr Tile kTile = kTiles[kTileIndex];
  static constexpr int kHeadDim = kTile.head_dim;
  static constexpr int kPairs = kTile.pairs;
  static constexpr int kThreads = 2 * kPairs * 32;
  static constexpr int kWarpKeys = kHeadDim <= 128 ? 32 : 16;
  static constexpr int kKeys = kPairs * kWarpKeys;
  static constexpr int kQueries = kTile.queries;
  static constexpr int kStages = kTile.stages;
  static constexpr int kHeldSteps = kTile.held_features / 16;

  // For dQ, the warps divide the features as far as they can, and then the queries.
  static constexpr int kFeatureParts = kHeadDim % 64 == 0 ? 4 : 2;
  static constexpr int kWarpFeatures = kHeadDim / kFeatureParts;
  static constexpr int kWarpQueries = kQueries * kFeatureParts / (2 * kPairs);
  static_assert(kWarpQueries % 16 == 0);

  // Offsets in shared memory. It begins with K and V. A stage has Q and a number for each of its
  // rows, and then the same for dO.
  static constexpr int kKeyBytes = kKeys * kHeadDim * Element::kBytes;
  static constexpr int kQueryBytes = kQueries * kHeadDim * Element::kBytes;
  static constexpr int kSideBytes = kQueryBytes + kQueries * 4;
  static constexpr int kStagesAt = 2 * kKeyBytes;
  static constexpr int kExchangesAt = kStagesAt + kStages * 2 * kSideBytes;
  static constexpr int kExchangeBytes = kWarpKeys * kQueries * 4;
  static constexpr int kWorkAt = kExchangesAt + kPairs * kExchangeBytes;
  static constexpr int kSharedBytes = kWorkAt + 256;
};

// The index of the first tile for this head size that fits.
template <int kHeadDim, int kSharedBytes, int kIndex = 0>
constexpr int tile_that_fits() {
  using Candidate = Config<Half, kIndex>;
  if constexpr (Candidate::kHeadDim == kHeadDim && Candidate::kSharedBytes <= kSharedBytes) {
    return kIndex;
  } else {
    return tile_that_fits<kHeadDim, kSharedBytes, kIndex + 1>();
  }
}

}  // namespace llmkern::attention::backward

// Which tile a problem gets, and how K is split, on every generation.
//
// A kernel here is a type with `Sum`, the tile's `kRows` and `kColumns`, `kSwapped`, the `kBlocks`
// that a multiprocessor should get, and `launch(call, rows, columns, problem)`. A swapped kernel
// computes the transposed product: the weights take the side of the MMA that is long and fixed, and
// a few tokens take the short one.
#pragma once

#include <algorithm>

#include "epilogue.cuh"
#include "llmkern/ptx/overlap.cuh"

namespace llmkern::quantization {

inline constexpr int kRowAlignment = 16;  // Bytes, for both cp.async and TMA.

constexpr int64_t tiles_along(int64_t extent, int tile) { return (extent + tile - 1) / tile; }

template <class Kernel>
int64_t tiles(const Problem& problem) {
  const int tokens = problem.tokens.rows, channels = problem.channels.rows;
  return tiles_along(Kernel::kSwapped ? channels : tokens, Kernel::kRows) *
         tiles_along(Kernel::kSwapped ? tokens : channels, Kernel::kColumns);
}

// The row and column of tile number `index`. The numbers go down a band of rows before they step
// right, so that tiles which run together cover a squarish patch and find their operands in L2.
template <int kBand>
__device__ int2 tile_in_bands(uint32_t index, int down, int across) {
  const uint32_t band_tiles = kBand * across, in_band = index % band_tiles;
  const int top = index / band_tiles * kBand, height = min(kBand, down - top);
  return make_int2(top + in_band % height, in_band / height);
}

// Adds the parts of a split K in a fixed order, so that results repeat exactly. Being a kernel of
// its own, it needs no counters, and no block ever waits for another.
template <class Sum>
__global__ void reduce_splits(const Epilogue epilogue, int splits) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int64_t elements = int64_t{epilogue.tokens} * epilogue.channels;
  const int channel = blockIdx.x * blockDim.x + threadIdx.x;
  if (channel >= epilogue.channels) return;

  const Channel terms = Channel::load(epilogue, channel);
  for (int token = blockIdx.y; token < epilogue.tokens; token += gridDim.y) {
    const Token token_terms = Token::load(epilogue, token);
    const Sum* parts =
        static_cast<const Sum*>(epilogue.partials) + int64_t{token} * epilogue.channels + channel;
    std::conditional_t<std::is_integral_v<Sum>, int64_t, float> total = 0;
#pragma unroll 4
    for (int split = 0; split < splits; ++split) total += parts[split * elements];
    store_element(epilogue, token, channel, dequantize(total, token_terms, terms));
  }
}

// As many equal parts of K as give at most `blocks` tiles.
inline int splits_to_fill(int blocks, int64_t tiles, int depth) {
  constexpr int kLeastDepth = 2048;     // Below this, a whole tile takes less than a second launch.
  constexpr int kLeastPartDepth = 512;  // Below this, a part is mostly the pipeline's filling.
  if (depth < kLeastDepth) return 1;
  int splits = std::clamp<int64_t>(blocks / tiles, 1, depth / kLeastPartDepth);
  while (depth % (splits * kRowAlignment) != 0) --splits;
  return splits;
}

template <class Kernel>
void multiply_swapped(Call& call, Problem problem) {
  static_assert(Kernel::kSwapped);
  using Sum = typename Kernel::Sum;
  const int tokens = problem.tokens.rows, channels = problem.channels.rows;
  if (problem.splits == 1) {
    problem.splits = splits_to_fill(call.device.multiprocessors * Kernel::kBlocks,
                                    tiles<Kernel>(problem), problem.depth);
  }
  if (problem.splits > 1) {
    if (!call.reserve_scratch(sizeof(Sum) * problem.splits * tokens * channels)) return;
    problem.epilogue.partials = call.scratch;
    problem.depth /= problem.splits;
  }
  Kernel::launch(call, problem.channels, problem.tokens, problem);
  if (problem.splits > 1) {
    constexpr int kThreads = 256, kMostGridRows = 65535;
    Launch shape = {dim3(tiles_along(channels, kThreads), std::min(tokens, kMostGridRows)),
                    kThreads};
    shape.overlap_previous = true;
    call.launch<reduce_splits<Sum>>(shape, problem.epilogue, problem.splits);
  }
}

// Swapped kernels, from the narrowest. The first that holds the tokens runs, or else the last.
template <class... Kernels>
struct Swapped {
  static constexpr int kMostTokens = std::max({Kernels::kColumns...});

  static void multiply(Call& call, const Problem& problem) {
    const int tokens = std::min(problem.tokens.rows, kMostTokens);
    ((tokens <= Kernels::kColumns && (multiply_swapped<Kernels>(call, problem), true)) || ...);
  }
};

// Runs the first of `Large` that has work for enough of the GPU, which its `kLeastWaves` says.
// Failing that, and for few tokens, runs one of `Few`, which is a Swapped.
template <class Few, class... Large>
void multiply(Call& call, const Problem& problem) {
  const auto try_large = [&](auto kernel) {
    using Kernel = decltype(kernel);
    if (tiles<Kernel>(problem) <= Kernel::kLeastWaves * call.device.multiprocessors) return false;
    Kernel::launch(call, problem.tokens, problem.channels, problem);
    return true;
  };
  const bool many = problem.tokens.rows > Few::kMostTokens && problem.splits == 1;
  if (!(many && (try_large(Large{}) || ...))) Few::multiply(call, problem);
}

}  // namespace llmkern::quantization

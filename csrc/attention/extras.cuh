// attn_mask and dropout. Only kernels that include this file pay for them.
//
// Both need tiles whose rows are the tokens of one head, which is a Problem with a `pack` of 1.
#pragma once

#include "csrc/attention/accumulator.cuh"
#include "csrc/attention/inputs.cuh"
#include "llmkern/ptx/math.cuh"

namespace llmkern::attention {

// attn_mask, which broadcasts to (batch, heads, queries, keys). It hides whatever lies beyond it.
struct Bias {
  // fp16's lowest number, and anything below it, counts as -inf. Float32 could not hold a
  // log-sum-exp far below that exactly enough to get the weights back from it.
  static constexpr float kHidden = -65504;

  const char* data;
  int64_t batch_stride, head_stride, query_stride, key_stride;  // In elements.
  uint32_t queries, keys;
  Dtype dtype;  // Bool, float32 or the queries' own.

  static Bias of(const Tensor& mask) {
    const auto extent = [&](int dim) -> uint32_t {
      return mask.size(dim) == 1 ? kUnbounded : counted(mask.size(dim), "tokens in attn_mask");
    };
    return {mask.as<char>(),
            broadcast_stride(mask, -4),
            broadcast_stride(mask, -3),
            broadcast_stride(mask, -2),
            broadcast_stride(mask, -1),
            extent(-2),
            extent(-1),
            mask.dtype};
  }

  __device__ __forceinline__ bool exists() const { return queries | keys; }

  static __device__ __forceinline__ float added(float logit, float bias) {
    return bias <= kHidden ? -kInfinity : logit + bias;
  }

  // Calls use(at), where at(token, key) is the bias for the tile's sequence and head.
  template <class Element, class Use>
  __device__ __forceinline__ void read(const QueryTile& tile, Use use) const {
    const int64_t first = tile.sequence.index * batch_stride + tile.first_head * head_stride;
    const auto with = [&](auto hidden, auto widen) {
      const auto* own = reinterpret_cast<const decltype(hidden)*>(data) + first;
      use([&](uint32_t token, uint32_t key) {
        const auto* address = own + token * query_stride + key * key_stride;
        return widen(token < queries && key < keys ? __ldg(address) : hidden);
      });
    };
    if (dtype == Dtype::kBool) {
      with(uint8_t{0}, [](uint8_t sees) { return sees ? 0 : kHidden; });
    } else if (dtype == Dtype::kFloat32) {
      with(float{kHidden}, [](float bias) { return bias; });
    } else {
      constexpr uint16_t kLowest = 0xFFFF << Element::kMantissaBits & 0xFFFF;  // -inf
      with(uint16_t{kLowest}, [](uint16_t bits) { return Element::unpack(bits).x; });
    }
  }

  // To logits, which begin at row `warp_row` of the tile, and at `key`.
  template <class Element, int kRowTiles, int kKeys>
  __device__ __forceinline__ void add(const QueryTile& tile, Accumulator<kRowTiles, kKeys>& logits,
                                      int warp_row, int key) const {
    if (!exists()) return;
    read<Element>(tile, [&](auto at) {
#pragma unroll
      for (int r = 0; r < logits.kThreadRows; ++r) {
#pragma unroll
        for (int c = 0; c < logits.kThreadColumns; ++c) {
          const float bias = at(tile.first_row + warp_row + logits.row(r),
                                key + logits.first_column() + logits.column_offset(c));
          logits.at(r, c) = added(logits.at(r, c), bias);
        }
      }
    });
  }
};

// Whether a weight is dropped depends on the seed, the sequence, the head, the query and the key,
// and on no tile, so every kernel finds the same. ops/torch_path/dropout.py does too.
//
// One call of Philox-2x32-10 gives 16 bits each to four weights: those of two queries that are 8
// apart and two keys that are 8 apart. A thread holds all four, be its rows queries or keys.
struct Dropout {
  const int64_t* seed;  // On the device, so that each replay of a CUDA graph can have another.
  uint32_t threshold;   // Weights whose bits are below its upper half are dropped.
  float gain;           // What the others are multiplied by.

  static Dropout of(const Inputs& inputs) {
    const auto threshold = static_cast<uint32_t>(std::min(inputs.dropout_p * 65536.0, 65535.0));
    return {inputs.dropout_seed.as<int64_t>(), threshold << 16, 1 / (1 - inputs.dropout_p)};
  }

  // Zeroes the dropped ones among numbers that begin at row `warp_row` of the tile, and at `key`.
  // Both are multiples of 16. With kKeyRows, `numbers` has a row for each key.
  template <bool kKeyRows = false, int kRowTiles, int kColumns>
  __device__ __forceinline__ void apply(const Problem& problem, const QueryTile& tile,
                                        Accumulator<kRowTiles, kColumns>& numbers, int warp_row,
                                        int key) const {
    if (!seed) return;
    const uint64_t words = __ldg(seed);
    const uint32_t stream = tile.sequence.index * problem.heads + tile.first_head;
    const uint32_t cipher_key = static_cast<uint32_t>(words) + stream * kStreamStep;
    const uint32_t query = static_cast<uint32_t>(words >> 32) + tile.first_row + warp_row;
#pragma unroll
    for (int r = 0; r < numbers.kThreadRows; r += 2) {
#pragma unroll
      for (int c = 0; c < numbers.kThreadColumns; ++c) {
        if (c % 4 >= 2) continue;
        const int row = numbers.row(r), column = numbers.first_column() + numbers.column_offset(c);
        const uint2 bits = kKeyRows ? philox({query + column, uint32_t(key + row)}, cipher_key)
                                    : philox({query + row, uint32_t(key + column)}, cipher_key);
#pragma unroll
        for (int later_query = 0; later_query < 2; ++later_query) {
#pragma unroll
          for (int later_key = 0; later_key < 2; ++later_key) {
            const uint32_t draw = (later_query ? bits.y : bits.x) << 16 * later_key;
            float& number = kKeyRows ? numbers.at(r + later_key, c + 2 * later_query)
                                     : numbers.at(r + later_query, c + 2 * later_key);
            if (draw < threshold) number = 0;
          }
        }
      }
    }
  }

 private:
  static constexpr uint32_t kStreamStep = 0xBB67AE85;  // Odd, so no two streams share a key.

  // Salmon et al., "Parallel random numbers: as easy as 1, 2, 3", 2011.
  static __device__ __forceinline__ uint2 philox(uint2 counter, uint32_t key) {
#pragma unroll
    for (int round = 0; round < 10; ++round, key += 0x9E3779B9) {
      const uint64_t product = uint64_t{0xD256D193} * counter.x;
      counter = {static_cast<uint32_t>(product >> 32) ^ key ^ counter.y,
                 static_cast<uint32_t>(product)};
    }
    return counter;
  }
};

struct Extras {
  Bias bias;
  Dropout dropout;

  static Extras of(const Inputs& inputs) {
    return {Bias::of(inputs.attn_mask), Dropout::of(inputs)};
  }
};

}  // namespace llmkern::attention

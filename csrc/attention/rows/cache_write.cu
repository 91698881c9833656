// write_kv_cache, and the append of flash_attn_with_kvcache, which also turns queries and keys.
#include <algorithm>

#include "csrc/attention/rows/rotation.cuh"
#include "llmkern/op.h"

namespace llmkern::attention {
namespace {

struct WriteInputs {
  Arguments& next;
  Tensor k = next();
  Tensor v = next();
  Tensor k_cache = next();
  Tensor v_cache = next();
  Tensor k_scale = next();
  Tensor v_scale = next();
  Tensor slot_mapping = next();  // With this, none of the rest is given.
  Tensor cache_seqlens = next();
  Tensor cache_batch_idx = next();
  Tensor block_table = next();
  Tensor q = next();
  Tensor q_out = next();
  Tensor cos = next();
  Tensor sin = next();
  int64_t cache_seqlen = next();  // In place of cache_seqlens.
  bool interleaved = next();
  bool queries_advance = next();  // Otherwise all of them take the first one's position.
};

// A token's "heads" are those of k, then of v, then of q.
enum Side { kKey, kValue, kQuery };

struct Write {
  Features sources[3], targets[3];
  PerHead scales[2];
  Rotation rotation;
  int tokens[3];
  int kv_heads, head_dim;
  bool queries_advance;

  int64_t pages, capacity, cache_seqlen, block_table_stride;
  Divisor page_size;
  const int64_t* slot_mapping;
  const int* cache_seqlens;
  const int* cache_batch_idx;
  const int* block_table;

  __device__ __forceinline__ int64_t length(int batch) const {
    return cache_seqlens ? __ldg(cache_seqlens + batch) : cache_seqlen;
  }

  // False if the token has no place in the cache. A sequence appends all of its keys, or none.
  __device__ __forceinline__ bool locate(int batch, int token, Place& place) const {
    if (!slot_mapping && (length(batch) < 0 || length(batch) + tokens[kKey] > capacity)) {
      return false;
    }
    const int64_t index = slot_mapping ? __ldg(slot_mapping + token) : length(batch) + token;
    if (index < 0 || index >= capacity) return false;
    if (slot_mapping || block_table) {
      place = {page_size.quotient(index), page_size.remainder(index)};
      if (block_table) place.page = __ldg(block_table + batch * block_table_stride + place.page);
    } else {
      place = {cache_batch_idx ? __ldg(cache_batch_idx + batch) : batch, static_cast<int>(index)};
    }
    return place.page >= 0 && place.page < pages;
  }
};

template <int kWidth>
__global__ void __launch_bounds__(kRowThreads)
    cache_write_kernel(const __grid_constant__ Write write, const __grid_constant__ ItemGrid grid) {
  ItemGrid::Item item;
  if (!grid.find(item)) return;
  const int side = (item.head >= write.kv_heads) + (item.head >= 2 * write.kv_heads);
  const int head = item.head - side * write.kv_heads;
  if (item.token >= write.tokens[side]) return;

  const Rotation& rotation = write.rotation;
  const int pairs = side == kValue ? 0 : rotation.pairs;
  VectorPair<kWidth> pair(item.index, pairs, rotation.interleaved, write.head_dim);
  Place place = {item.batch, item.token};
  const auto load = pair.load(write.sources[side], item.batch, item.token, head);
  if (side != kQuery && !write.locate(item.batch, item.token, place)) return;
  if (pairs) {
    const int64_t first = write.length(item.batch);
    const bool advances = side == kKey || write.queries_advance;
    const bool fits = first + (advances ? write.tokens[side] : 1) <= rotation.positions;
    rotation.turn(pair, load, item.index, fits ? first + (advances ? item.token : 0) : -1);
  } else {
    load.arrive(pair.a, pair.b);
  }

  const Features& target = write.targets[side];
  if (target.dtype == Float8E4M3::kDtype) {
    const Scale scale = {write.scales[side].at(item.batch, head, 1)};
    store_fp8(target.at(place.page, place.slot, head, pair.first), pair.a, scale);
    store_fp8(target.at(place.page, place.slot, head, pair.second), pair.b, scale);
  } else {
    pair.store(target, place.page, place.slot, head);
  }
}

template <int kWidth>
void launch(Call& call, const WriteInputs& in, const Write& write) {
  const ItemGrid grid(
      in.k.ndim == 4 ? in.k.size(0) : 1, std::max(write.tokens[kKey], write.tokens[kQuery]),
      2 * write.kv_heads + in.q.size(-2), VectorPair<kWidth>::per_row(write.head_dim));
  call.launch<cache_write_kernel<kWidth>>(grid.launch(), write, grid);
}

}  // namespace

void cache_write(Call& call, const WriteInputs& in) {
  const int new_keys = counted(in.slot_mapping ? in.slot_mapping.size(0) : in.k.size(1), "tokens");
  const int64_t pages_in_reach = in.slot_mapping  ? in.k_cache.size(0)
                                 : in.block_table ? in.block_table.size(1)
                                                  : 1;
  const Write write = {
      {Features::of(in.k), Features::of(in.v), Features::of(in.q)},
      {Features::of(in.k_cache), Features::of(in.v_cache), Features::of(in.q_out)},
      {PerHead::of(in.k_scale), PerHead::of(in.v_scale)},
      Rotation::of(in.cos, in.sin, in.interleaved),
      {new_keys, new_keys, counted(in.q.size(1), "tokens")},
      counted(in.k.size(-2), "heads"),
      counted(in.k.size(-1), "features"),
      in.queries_advance,
      in.k_cache.size(0),
      counted(pages_in_reach * in.k_cache.size(1), "slots"),
      in.cache_seqlen,
      in.block_table.stride(0),
      in.k_cache.size(1),
      in.slot_mapping.as<int64_t>(),
      in.cache_seqlens.as<int>(),
      in.cache_batch_idx.as<int>(),
      in.block_table.as<int>(),
  };
  const bool vectors =
      fit_vectors({in.k, in.v, in.k_cache, in.v_cache, in.q, in.q_out, in.cos, in.sin});
  (vectors ? launch<8> : launch<1>)(call, in, write);
}
LLMKERN_OP(cache_write);

}  // namespace llmkern::attention

// One backward pass, as its three kernels see it: `prepare`, the main one and `finish`.
#pragma once

#include "csrc/attention/extras.cuh"
#include "llmkern/call.h"

namespace llmkern::attention::backward {

// What the op takes after the forward pass's Inputs. dk and dv have a head for each head of q, and
// Python adds up each group's. With lengths on the device, they arrive as zeros.
struct Gradients {
  Arguments& next;
  Tensor dout = next();
  Tensor dlse = next();  // Optional.
  Tensor dq = next();
  Tensor dk = next();
  Tensor dv = next();
  bool deterministic = next();
};

// Scratch memory comes in slots, each for this many queries of one sequence and head.
inline constexpr int kSlotRows = 64;

// What the main kernel needs to know of a slot's queries.
struct RowTerms {
  float lse[kSlotRows];    // In powers of two. It is +inf for a row without keys, and for padding.
  float delta[kSlotRows];  // The mean of the weights' gradients, which the softmax takes from each.
};

// dQ is summed in float32 in the order of an accumulator, so that a warp adds to whole lines of the
// cache. A slot is a row of fragments for each 16 queries, and a fragment has 8 features of them.
inline constexpr int kFragmentFloats = 16 * 8;

// Where a lane's `index`-th register lies in a fragment. From sm90, one instruction adds all four.
__device__ constexpr int in_fragment(int lane, int index) {
  return LLMKERN_SM >= 90 ? 4 * lane + index : 32 * index + lane;
}

struct Pass {
  Problem problem;
  Extras extras;
  Rows dout, dlse, dq, dk, dv;

  RowTerms* terms;
  float* dq_sums;  // (copies, slots, floats of a slot)
  int64_t slots;
  int head_slots;   // For one head: of one sequence, or with cu_seqlens_q of all.
  int slot_floats;  // The head size is the tile's.

  // The tiles of keys of one sequence and head are dealt out to `splits` blocks in turn. Atomic
  // additions from several blocks come in any order, so a deterministic pass gives each its own
  // copy of dQ.
  Divisor splits;
  int copies;

  // A column is one head of one sequence. Blocks go through sections of columns whose queries and
  // gradients fit in L2 together. In each, the first keys come first: they have the most queries.
  int columns;
  Divisor heads, section_columns, section_blocks;
  int blocks;

  // With cu_seqlens_q, slots are numbered as in Schedule.
  __device__ __forceinline__ int64_t first_slot(const Sequence& sequence, int head) const {
    if (!problem.cu_seqlens_q) return (int64_t{sequence.index} * heads.value + head) * head_slots;
    return int64_t{head} * head_slots + sequence.query_start / kSlotRows + sequence.index + 1;
  }

  __device__ __forceinline__ float* sums_of(int copy, int64_t slot) const {
    return dq_sums + (copy * slots + slot) * slot_floats;
  }
};

struct MainKernel {
  int head_dim;
  int keys;  // In a tile.
  void (*launch)(Call&, const Pass&);
};

// Launches all three.
void run(Call& call, const Inputs& inputs, const Gradients& gradients, const MainKernel& kernel);

}  // namespace llmkern::attention::backward

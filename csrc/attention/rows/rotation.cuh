// Rotary embedding of one row, by threads that each hold two of its vectors.
#pragma once

#include "csrc/attention/rows/features.cuh"

namespace llmkern::attention {

// The two vectors of a row that one thread moves: both sides of its pairs, so that it can work in
// place. After the features that turn, the rest are divided in the same way.
template <int kWidth>
struct VectorPair {
  int first, second;  // Their first features. An odd last vector is both.
  Vector<kWidth> a, b;

  static constexpr int per_row(int features) { return ceil_div(features, 2 * kWidth); }

  // The row's first 2 * `pairs` features turn.
  __device__ __forceinline__ VectorPair(int index, int pairs, bool interleaved, int features) {
    const int start = index * kWidth;
    if (start < pairs) {
      first = interleaved ? 2 * start : start;
      second = first + (interleaved ? kWidth : pairs);
    } else {
      first = pairs + start;
      second = first + ceil_div(features - 2 * pairs, 2 * kWidth) * kWidth;
      if (second >= features) second = first;
    }
  }

  __device__ __forceinline__ LoadOfTwo<kWidth> load(const Features& source, int batch, int token,
                                                    int head) const {
    return {source.dtype, source.at(batch, token, head, first),
            source.at(batch, token, head, second)};
  }

  __device__ __forceinline__ void store(const Features& target, int batch, int token,
                                        int head) const {
    attention::store(target.dtype, target.at(batch, token, head, first), a);
    attention::store(target.dtype, target.at(batch, token, head, second), b);
  }
};

struct Rotation {
  Features cos, sin;  // (positions, pairs), so a position is a "head".
  int positions;
  int pairs;
  bool interleaved;
  float direction;  // -1 turns back, as a gradient needs.

  static Rotation of(const Tensor& cos, const Tensor& sin, bool interleaved,
                     bool backwards = false) {
    return {Features::of(cos),
            Features::of(sin),
            counted(cos.size(0), "positions"),
            counted(cos.size(1), "pairs"),
            interleaved,
            backwards ? -1.0f : 1.0f};
  }

  // Turns the row's `index`-th VectorPair as it arrives. A position outside the tables makes it
  // NaN.
  template <int kWidth>
  __device__ __forceinline__ void turn(VectorPair<kWidth>& pair, const LoadOfTwo<kWidth>& load,
                                       int index, int64_t position) const {
    const int start = index * kWidth;
    if (position < 0 || position >= positions) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) pair.a.x[i] = pair.b.x[i] = kNan;
      return;
    }
    if (start >= pairs) return load.arrive(pair.a, pair.b);
    const LoadOfTwo<kWidth> angles(cos.dtype, cos.at(0, 0, position, start),
                                   sin.at(0, 0, position, start));
    Vector<kWidth> c, s;
    angles.arrive(c, s);
    load.arrive(pair.a, pair.b);

    const auto turn_one = [&](float& x, float& y, int i) {
      const float sine = direction * s.x[i];
      const float turned = x * c.x[i] - y * sine;
      y = x * sine + y * c.x[i];
      x = turned;
    };
    if (interleaved) {
      const auto at = [&](int i) -> float& { return (i < kWidth ? pair.a : pair.b).x[i % kWidth]; };
#pragma unroll
      for (int i = 0; i < kWidth; ++i) turn_one(at(2 * i), at(2 * i + 1), i);
    } else {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) turn_one(pair.a.x[i], pair.b.x[i], i);
    }
  }
};

}  // namespace llmkern::attention

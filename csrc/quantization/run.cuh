// A run of neighbouring elements, moved between registers and global memory in the widest accesses
// that its address allows. Rows need not be aligned, nor be a whole number of runs long.
#pragma once

#include <cstdint>

namespace llmkern::quantization {

// `Bits` is the unsigned integer of an element's size.
template <class Bits, int kSize>
struct alignas(sizeof(Bits) * kSize < 16 ? sizeof(Bits) * kSize : 16) Run {
  static constexpr int kPerWord = 4 / sizeof(Bits);
  static constexpr int kWords = kSize / kPerWord;
  uint32_t words[kWords];

  // `count` is the number of elements from the address to the row's end: it may be any integer.
  __device__ static bool fits(const Bits* address, int count) {
    return count >= kSize && reinterpret_cast<uintptr_t>(address) % alignof(Run) == 0;
  }

  __device__ static Run load_whole(const Bits* from) { return *reinterpret_cast<const Run*>(from); }

  // What lies past the end is not written, and reads as zero.
  __device__ static Run load(const Bits* from, int count) {
    if (fits(from, count)) return load_whole(from);
    Run run = {};
    using Half = Run<Bits, kSize / 2>;
    if (count >= kSize && Half::fits(from, count)) {  // As in `store`.
      const Half halves[] = {Half::load_whole(from), Half::load_whole(from + kSize / 2)};
#pragma unroll
      for (int i = 0; i < kWords; ++i)
        run.words[i] = halves[i / Half::kWords].words[i % Half::kWords];
    } else if (count > 0) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        if (i < count) run.words[i / kPerWord] |= uint32_t{from[i]} << shift(i);
      }
    }
    return run;
  }

  __device__ void store(Bits* to, int count) const {
    if (fits(to, count)) {
      *reinterpret_cast<Run*>(to) = *this;
    } else if constexpr (kSize == 8) {
      // Widths such as Qwen2.5-VL's 3420 align every other row to half a run.
      half(0).store(to, count);
      half(1).store(to + 4, count - 4);
    } else {
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        if (i < count) to[i] = words[i / kPerWord] >> shift(i);
      }
    }
  }

 private:
  __device__ static int shift(int i) { return i % kPerWord * 8 * sizeof(Bits); }

  __device__ auto half(int which) const {
    Run<Bits, kSize / 2> part;
#pragma unroll
    for (int i = 0; i < part.kWords; ++i) part.words[i] = words[which * part.kWords + i];
    return part;
  }
};

}  // namespace llmkern::quantization

// Everything that the host hands the kernel.
#pragma once

#include "csrc/attention/schedule.cuh"
#include "csrc/fa3/key_source.cuh"

namespace llmkern::attention::fa3 {

template <class Config>
struct Parameters {
  KeySource k, v;
  Problem problem;
  Schedule<Config::kRows> schedule;

  // The keys of one TMA box. They divide a run of keys, and with a block table also a page.
  Divisor box_keys;

  // Counts the tiles that blocks have claimed after their first. Without it the order is fixed.
  int* claimed;
};

}  // namespace llmkern::attention::fa3

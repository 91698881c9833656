// A consumer warpgroup: 64 rows of each of the block's tiles, from their scores to their output.
//
// Every step issues two products, this step's scores and the last step's weights by values, and
// works out this step's weights while the second runs. The steps go on across tiles, so the tensor
// cores also have work while one tile ends and the next begins.
//
// Most steps are plain: no mask cuts their keys, their logits need only the scale, and their tile
// goes on after them. These have a loop of their own, which tests for none of that. Each waits for
// the next one's keys among its exponentials, where that costs no time.
#pragma once

#include <utility>

#include "csrc/attention/pipeline/output.cuh"
#include "csrc/fa3/stages.cuh"
#include "csrc/fa3/tiles.h"
#include "llmkern/ptx/tma.cuh"

namespace llmkern::attention::fa3 {

template <class Config>
class Consumer {
  using Element = typename Config::Element;
  using Weight = typename Config::Weight;
  using Queries = typename Stages<Config>::Queries;
  using Keys = typename Stages<Config>::Operand;
  using Scores = Accumulator<1, Config::kKeys>;
  using Turn = NamedBarrier<2 * kWarpgroupSize>;
  static constexpr int kKeys = Config::kKeys;
  static constexpr int kLast = Config::kConsumers - 1;

  enum class Step { kFirst, kGeneral, kPlain };  // The block's first has no values to add.

  // What the output so far must be scaled by, once the tensor cores have let go of it.
  struct Rescaling {
    int needed = false;  // ptxas would pack a bool into a byte, and unpack it in every step.
    float factors[2];
  };

 public:
  __device__ __forceinline__ Consumer(const Problem& problem, Stages<Config> shared, int index)
      : problem_(problem), shared_(shared), index_(index) {}

  __device__ __forceinline__ void run() {
    steps_left_ = shared_.begin_work(tile_);
    if (steps_left_ == 0) return;
    begin_tile();
    if (index_ == kLast) pass_turn();
    step<Step::kFirst>();

    while (true) {
      if constexpr (Config::kWidens) {
        shared_.spread_nan(problem_, shared_.work(tile_).mask, step_ - 1, steps_.last_key(),
                           warp_row(), output_);
      }
      if constexpr (Config::kSparse) {
#pragma unroll 1
        while (steps_left_ > 0) rescale(step<Step::kGeneral>());
      } else {
        take_plain_steps();
      }

      // The next tile's first step adds this one's last values.
      const Softmax<1> finished = softmax_.folded();
      const bool ends = Config::kSparse || steps_left_ == 0;
      if (ends) {
        steps_left_ = shared_.begin_work(++tile_);
        if (steps_left_ == 0) break;
        begin_tile();
      }
      const Rescaling rescaling = step<Step::kGeneral>();
      if (ends) {
        end_tile(finished);
        output_ = {};
      } else {
        rescale(rescaling);
      }
    }

    wait_for_turn();
    add_values();
    if (index_ != kLast) pass_turn();
    await_output();
    end_tile(softmax_);
  }

 private:
  __device__ __forceinline__ void begin_tile() {
    const Work& work = shared_.work(tile_);
    steps_ = Steps<Config>(work.first_key);
    softmax_ = Softmax<1>(work.logits.softmax_scale(), work.mask.tile.sequence.bad);
    shared_.queries(index_).wait_for(tile_);
    fence_async_proxy();
  }

  __device__ __forceinline__ void end_tile(const Softmax<1>& softmax) {
    store_output<Element>(problem_, shared_.work(tile_ - 1).mask.tile, warp_row(), softmax,
                          output_);
    shared_.end_work(tile_ - 1);
  }

  __device__ __forceinline__ void take_plain_steps() {
    const Work& work = shared_.work(tile_);
    const int count = min(steps_.uncut(work.mask), steps_left_ - 1);
    if (count <= 0 || work.logits.need_rewriting) return;
    steps_.skip(count);
    steps_left_ -= count;
    shared_.key_operands().wait_for(step_);
    const uint32_t end = step_ + count;
#pragma unroll 1
    do {
      rescale(step<Step::kPlain>());
    } while (step_ != end);
  }

  __device__ __forceinline__ void rescale(const Rescaling& rescaling) {
    if (__builtin_expect(rescaling.needed, 0)) {
      output_.scale_row(0, rescaling.factors[0]);
      output_.scale_row(1, rescaling.factors[1]);
    }
  }

  template <Step kStep>
  __device__ __forceinline__ Rescaling step() {
    constexpr bool kAddValues = kStep != Step::kFirst;
    Scores scores;
    if constexpr (kStep != Step::kPlain) shared_.key_operands().wait_for(step_);
    wait_for_turn();
    multiply_keys(scores, std::make_integer_sequence<int, Config::kHeadDim / 16>{});
    if constexpr (kAddValues) add_values();
    pass_turn();
    if constexpr (kStep == Step::kPlain) {
      await_scores<kAddValues>(scores);
    } else {
      await_logits<kAddValues>(scores);
    }

    Rescaling rescaling;
    softmax_.template update<kStep == Step::kPlain ? Config::kEarlyColumns : 0>(
        scores, [&](int r, float factor) {
          rescaling.needed = true;
          rescaling.factors[r] = factor;
        });
    pin(scores.registers[0]);

    // ptxas would put the wait for the values' product ahead of the exponentials, but it cannot
    // move that past a loop. So a general step waits once more for values that came long ago.
    if constexpr (kStep == Step::kPlain) shared_.key_operands().wait_for(step_ + 1);
    if constexpr (kStep == Step::kGeneral) shared_.value_operands().wait_for(step_ - 1);
    if constexpr (kAddValues) await_output();
    pin(scores.registers[0]);
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i) weights_[i] = scores.template operand<Weight>(0, i);
    ++step_;
    return rescaling;
  }

  template <bool kValuesRunning>
  __device__ __forceinline__ void await_scores(Scores& scores) {
    wait_for_products<kValuesRunning ? 1 : 0>();
    pin(scores.registers[0]);
    shared_.key_operands().release(step_);
  }

  // The scores, with the call's options and the mask applied.
  template <bool kValuesRunning>
  __device__ __forceinline__ void await_logits(Scores& scores) {
    const Work& work = shared_.work(tile_);
    // Searching a block mask takes loads, which the keys' loader has already waited for.
    const StepKeys<Config> keys =
        Config::kSparse ? shared_.step_keys(step_) : steps_.next(problem_, work.mask);
    const bool rewrite = work.logits.need_rewriting;
    if constexpr (Config::kSparse) __syncwarp();
    await_scores<kValuesRunning>(scores);
    if (--steps_left_ == 0) shared_.queries(index_).release(tile_);

#pragma unroll
    for (int i = 0; i < Config::kRuns; ++i) {
      auto& part = scores.template part<Config::kRunKeys>(i);
      const auto [key, cut] = keys.runs[i];
      if (__builtin_expect(rewrite, 0)) {
        work.logits.rewrite(problem_, work.mask.tile, part, warp_row(), key);
      }
      if (__builtin_expect(cut, 0)) work.mask.apply(problem_, part, warp_row(), key);
    }
  }

  template <int... kSteps>
  __device__ __forceinline__ void multiply_keys(Scores& scores,
                                                std::integer_sequence<int, kSteps...>) {
    const Queries queries = {SharedMatrix::encode(shared_.queries(index_).slot(tile_))};
    const Keys keys = {SharedMatrix::encode(shared_.key_operands().slot(step_))};
    begin_products();
    (multiply_async<Element, (kSteps > 0)>(Columns<kKeys>{}, scores.registers[0],
                                           queries.template features<kSteps>(),
                                           keys.template features<kSteps>()),
     ...);
    commit_products();
  }

  // Those of the step before.
  __device__ __forceinline__ void add_values() {
    constexpr int kWhole = Config::kHeadDim - Keys::kTailFeatures;
    // ptxas fits each instruction into the registers at launch, whatever a warp takes later.
    constexpr int kWidth = kWhole / 2 < Config::kLaunchRegisters ? kWhole : kWhole / 2;
    const Keys values = {SharedMatrix::encode(shared_.value_operands().slot(step_ - 1))};
    float* output = output_.registers[0];
    shared_.value_operands().wait_for(step_ - 1);
    pin(weights_);
    pin(output_.registers[0]);
    begin_products();
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i) {
#pragma unroll
      for (int first = 0; first < kWhole; first += kWidth) {
        multiply_async<Weight>(Columns<kWidth>{}, output + first / 2, weights_[i],
                               values.rows(i, first / kPanelFeatures));
      }
      if constexpr (Keys::kTailFeatures > 0) {
        multiply_async<Weight>(Columns<Keys::kTailFeatures>{}, output + kWhole / 2, weights_[i],
                               values.tail_rows(i));
      }
    }
    commit_products();
  }

  __device__ __forceinline__ void await_output() {
    wait_for_products<0>();
    pin(output_.registers[0]);
    shared_.value_operands().release(step_ - 1);
  }

  // Consumers issue their products in turn, so that one's run while the others are in the softmax.
  __device__ __forceinline__ void wait_for_turn() const {
    if constexpr (Config::kTakeTurns) Turn{1 + index_}.arrive_and_wait();
  }
  __device__ __forceinline__ void pass_turn() const {
    if constexpr (Config::kTakeTurns) Turn{index_ == kLast ? 1 : 2 + index_}.arrive();
  }

  __device__ __forceinline__ int warp_row() const { return 16 * (warp_index() - kWarpgroupWarps); }

  const Problem& problem_;
  const Stages<Config> shared_;
  const int index_;

  uint32_t tile_ = 0, step_ = 0;  // The rings' item numbers.
  int steps_left_;                // In this tile.
  Steps<Config> steps_;
  Softmax<1> softmax_{0, false};
  uint4 weights_[kKeys / 16];  // Of the step before.
  Accumulator<1, Config::kHeadDim> output_ = {};
};

}  // namespace llmkern::attention::fa3

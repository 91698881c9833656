// What the sm90 and sm100 kernels share: CUTLASS's mainloop on TMA, for operands that both run
// along K. It takes the parts of a split K as a batch.
#pragma once

#include "cutlass_setup.h"

#include <cutlass/arch/mma.h>
#include <cutlass/layout/matrix.h>
#include <cute/tensor.hpp>
#include <cutlass/gemm/collective/collective_builder_decl.hpp>
#include <cutlass/gemm/collective/collective_mma_decl.hpp>

#include "dispatch.cuh"

namespace llmkern::quantization {

template <int... kSizes>
using Extents = cute::Shape<cute::Int<kSizes>...>;

template <class Arch, class Element, class Tile, class Cluster, class Schedule, class Stages>
using TmaMainloop = typename cutlass::gemm::collective::CollectiveBuilder<
    Arch, cutlass::arch::OpClassTensorOp, Element, cutlass::layout::RowMajor, kRowAlignment,
    Element, cutlass::layout::ColumnMajor, kRowAlignment, SumOf<Element>, Tile, Cluster, Stages,
    Schedule>::CollectiveOp;

template <class Mainloop>
auto mainloop_arguments(const Operand& rows, const Operand& columns, const Problem& problem) {
  using Element = typename Mainloop::ElementA;
  typename Mainloop::Arguments arguments;
  arguments.ptr_A = static_cast<const Element*>(rows.data);
  arguments.dA = {rows.stride, cute::_1{}, problem.depth};
  arguments.ptr_B = static_cast<const Element*>(columns.data);
  arguments.dB = {columns.stride, cute::_1{}, problem.depth};
  return arguments;
}

}  // namespace llmkern::quantization

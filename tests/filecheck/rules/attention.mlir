// RUN: pirkit-opt %s -p spmd-propagate,spmd-lower > %t
// RUN: filecheck %s < %t
// RUN: filecheck %s --check-prefix=SENT < %t

// Batch and heads are independent, even where query heads share a key head.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "q", shape = [2, 5, 4, 8], dtype = float32) : tensor<2x5x4x8xf32>
    %1 = dist.shard_tensor(%0, placement = [a, _, b, _]) : tensor<2x5x4x8xf32>
    %2 = pd_op.data(name = "k", shape = [2, 5, 2, 8], dtype = float32) : tensor<2x5x2x8xf32>
    %3 = dist.shard_tensor(%2, placement = [a, _, b, _]) : tensor<2x5x2x8xf32>
    %4, %5, %6 = pd_op.fused_rotary_position_embedding(%1, %3) : tensor<2x5x4x8xf32>, tensor<2x5x2x8xf32>, none
    %7, %8, %9, %10 = pd_op.flash_attn(%4, %5, %3, causal = true) : tensor<2x5x4x8xf32>, tensor<0xf32>, tensor<2x4x5xf32>, tensor<2xi64>
    pd_op.fetch(%7, name = "out0")
    func.return
  }
}

// CHECK: pd_op.fused_rotary_position_embedding(%{{.*}}, %{{.*}}) : tensor<1x5x2x8xf32>, tensor<1x5x1x8xf32>, none
// CHECK: pd_op.flash_attn(%{{.*}}, %{{.*}}, %{{.*}}, causal = true) : tensor<1x5x2x8xf32>, tensor<0xf32>, tensor<1x2x5xf32>, tensor<2xi64>

// SENT-NOT: dist.all_gather
// SENT-NOT: dist.all_to_all
// SENT-NOT: dist.all_reduce

// RUN: pirkit-opt %s -p spmd-propagate,spmd-lower > %t
// RUN: filecheck %s < %t
// RUN: filecheck %s --check-prefix=SENT < %t

// A broadcast dimension is not split, and a nonlinear op finishes a pending sum first.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "x", shape = [8, 6], dtype = float32) : tensor<8x6xf32>
    %1 = dist.shard_tensor(%0, placement = [a, b]) : tensor<8x6xf32>
    %2 = pd_op.data(name = "y", shape = [1, 6], dtype = float32) : tensor<1x6xf32>
    %3 = dist.shard_tensor(%2, placement = [_, b]) : tensor<1x6xf32>
    %4 = pd_op.data(name = "c", shape = [8, 1], dtype = bool) : tensor<8x1xi1>
    %5 = dist.shard_tensor(%4, placement = [a, _]) : tensor<8x1xi1>
    %6 = pd_op.where(%5, %1, %3) : tensor<8x6xf32>
    %7 = pd_op.sum(%6, axis = [1]) : tensor<8xf32>
    %8 = pd_op.mish(%7) : tensor<8xf32>
    pd_op.fetch(%8, name = "out0")
    func.return
  }
}

// CHECK: pd_op.where(%{{.*}}, %{{.*}}, %{{.*}}) : tensor<4x3xf32>
// CHECK: pd_op.sum(%{{.*}}, axis = [1]) : tensor<4xf32>
// CHECK: dist.all_reduce(%{{.*}}, over = <b = 2>) : tensor<4xf32>
// CHECK: pd_op.mish(%{{.*}}) : tensor<4xf32>

// SENT-NOT: dist.all_gather
// SENT-NOT: dist.all_to_all

// RUN: pirkit-opt %s -p spmd-propagate,spmd-lower > %t
// RUN: filecheck %s < %t
// RUN: filecheck %s --check-prefix=SENT < %t

// A split index splits the result, and leaves the gradient a partial sum.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "x", shape = [10, 6], dtype = float32) : tensor<10x6xf32>
    %1 = dist.shard_tensor(%0, placement = [_, b]) : tensor<10x6xf32>
    %2 = pd_op.data(name = "i", shape = [8], dtype = int64) : tensor<8xi64>
    %3 = dist.shard_tensor(%2, placement = [a]) : tensor<8xi64>
    %4 = pd_op.gather(%1, %3) : tensor<8x6xf32>
    %5 = pd_op.gather_grad(%1, %3, %4) : tensor<10x6xf32>
    pd_op.fetch(%4, name = "out0")
    pd_op.fetch(%5, name = "out1", col = 1)
    func.return
  }
}

// CHECK: pd_op.gather(%{{.*}}, %{{.*}}) : tensor<4x3xf32>
// CHECK: pd_op.gather_grad(%{{.*}}, %{{.*}}, %{{.*}}) : tensor<10x3xf32>
// CHECK: dist.all_reduce(%{{.*}}, over = <a = 2>) : tensor<10x3xf32>

// SENT-NOT: dist.all_gather
// SENT-NOT: dist.all_to_all

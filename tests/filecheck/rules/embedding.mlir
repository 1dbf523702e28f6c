// RUN: pirkit-opt %s -p spmd-propagate,spmd-lower > %t
// RUN: filecheck %s < %t
// RUN: filecheck %s --check-prefix=SENT < %t

// Each rank looks up the rows that it holds.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "w", shape = [20, 6], dtype = float32) : tensor<20x6xf32>
    %1 = dist.shard_tensor(%0, placement = [b, _]) : tensor<20x6xf32>
    %2 = pd_op.data(name = "i", shape = [8], dtype = int64) : tensor<8xi64>
    %3 = dist.shard_tensor(%2, placement = [a]) : tensor<8xi64>
    %4 = pd_op.c_embedding(%1, %3) : tensor<8x6xf32>
    pd_op.fetch(%4, name = "out0")
    func.return
  }
}

// CHECK: dist.span(over = <b = 2>, size = 20) : tensor<i64>, tensor<i64>
// CHECK: pd_op.c_embedding(%{{.*}}, %{{.*}}) : tensor<4x6xf32>
// CHECK: dist.all_reduce(%{{.*}}, over = <b = 2>) : tensor<4x6xf32>

// SENT-NOT: dist.all_gather
// SENT-NOT: dist.all_to_all

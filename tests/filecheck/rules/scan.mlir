// RUN: pirkit-opt %s -p spmd-propagate,spmd-lower > %t
// RUN: filecheck %s < %t
// RUN: filecheck %s --check-prefix=SENT < %t

// A scan or a sort needs its own axis whole, and keeps the other splits.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "x", shape = [8, 6], dtype = float32) : tensor<8x6xf32>
    %1 = dist.shard_tensor(%0, placement = [a, b]) : tensor<8x6xf32>
    %2, %3 = pd_op.cummax(%1, axis = 1) : tensor<8x6xf32>, tensor<8x6xi64>
    %4, %5 = pd_op.argsort(%1, axis = 1) : tensor<8x6xf32>, tensor<8x6xi64>
    pd_op.fetch(%2, name = "out0")
    pd_op.fetch(%4, name = "out1", col = 1)
    func.return
  }
}

// CHECK: dist.all_gather(%{{.*}}, over = <b = 2>, dim = 1) : tensor<4x6xf32>
// CHECK: pd_op.cummax(%{{.*}}, axis = 1) : tensor<4x6xf32>, tensor<4x6xi64>
// CHECK: pd_op.argsort(%{{.*}}, axis = 1) : tensor<4x6xf32>, tensor<4x6xi64>

// SENT-NOT: dist.all_to_all
// SENT-NOT: dist.all_reduce

// RUN: pirkit-opt %s -p spmd-propagate,spmd-lower > %t
// RUN: filecheck %s < %t
// RUN: filecheck %s --check-prefix=SENT < %t

// A split axis leaves a partial value of the reduction's own kind.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "x", shape = [8, 6], dtype = float32) : tensor<8x6xf32>
    %1 = dist.shard_tensor(%0, placement = [a, b]) : tensor<8x6xf32>
    %2 = pd_op.data(name = "m", shape = [8, 6], dtype = bool) : tensor<8x6xi1>
    %3 = dist.shard_tensor(%2, placement = [a, b]) : tensor<8x6xi1>
    %4 = pd_op.amax(%1, axis = [1]) : tensor<8xf32>
    %5 = pd_op.prod(%1, axis = [1]) : tensor<8xf32>
    %6 = pd_op.any(%3, axis = [1]) : tensor<8xi1>
    %7 = pd_op.mean(%1, axis = [1]) : tensor<8xf32>
    pd_op.fetch(%4, name = "out0")
    pd_op.fetch(%5, name = "out1", col = 1)
    pd_op.fetch(%6, name = "out2", col = 2)
    pd_op.fetch(%7, name = "out3", col = 3)
    func.return
  }
}

// CHECK: pd_op.amax(%{{.*}}, axis = [1]) : tensor<4xf32>
// CHECK: dist.all_reduce(%{{.*}}, over = <b = 2>, kind = "max") : tensor<4xf32>
// CHECK: pd_op.prod(%{{.*}}, axis = [1]) : tensor<4xf32>
// CHECK: dist.all_reduce(%{{.*}}, over = <b = 2>, kind = "prod") : tensor<4xf32>
// CHECK: pd_op.any(%{{.*}}, axis = [1]) : tensor<4xi1>
// CHECK: dist.all_reduce(%{{.*}}, over = <b = 2>, kind = "any") : tensor<4xi1>
// CHECK: dist.all_reduce(%{{.*}}, over = <b = 2>) : tensor<4xf32>

// SENT-NOT: dist.all_gather
// SENT-NOT: dist.all_to_all

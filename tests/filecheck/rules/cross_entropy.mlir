// RUN: pirkit-opt %s -p spmd-propagate,spmd-lower > %t
// RUN: filecheck %s < %t
// RUN: filecheck %s --check-prefix=SENT < %t

// Split classes are never gathered.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "x", shape = [8, 64], dtype = float32) : tensor<8x64xf32>
    %1 = dist.shard_tensor(%0, placement = [a, b]) : tensor<8x64xf32>
    %2 = pd_op.data(name = "l", shape = [8, 1], dtype = int64) : tensor<8x1xi64>
    %3 = dist.shard_tensor(%2, placement = [a, _]) : tensor<8x1xi64>
    %4, %5 = pd_op.c_softmax_with_cross_entropy(%1, %3) : tensor<8x64xf32>, tensor<8x1xf32>
    pd_op.fetch(%5, name = "out0")
    func.return
  }
}

// CHECK: pd_op.max(%{{.*}}, axis = [-1], keepdim = true) : tensor<4x1xf32>
// CHECK: dist.all_reduce(%{{.*}}, over = <b = 2>, kind = "max") : tensor<4x1xf32>
// CHECK: pd_op.sum(%{{.*}}, axis = [-1], keepdim = true) : tensor<4x1xf32>
// CHECK: dist.all_reduce(%{{.*}}, over = <b = 2>) : tensor<4x1xf32>
// CHECK: pd_op.sum(%{{.*}}, axis = [-1], keepdim = true) : tensor<4x1xf32>
// CHECK: dist.all_reduce(%{{.*}}, over = <b = 2>) : tensor<4x1xf32>

// SENT-NOT: dist.all_gather
// SENT-NOT: dist.all_to_all

// RUN: pirkit-opt %s -p spmd-propagate,spmd-lower > %t
// RUN: filecheck %s < %t
// RUN: filecheck %s --check-prefix=SENT < %t

// A softmax along a split axis exchanges a maximum and a sum.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "x", shape = [8, 64], dtype = float32) : tensor<8x64xf32>
    %1 = dist.shard_tensor(%0, placement = [a, b]) : tensor<8x64xf32>
    %2 = pd_op.softmax(%1, axis = 1) : tensor<8x64xf32>
    pd_op.fetch(%2, name = "out0")
    func.return
  }
}

// CHECK: pd_op.max(%{{.*}}, axis = [1], keepdim = true) : tensor<4x1xf32>
// CHECK: dist.all_reduce(%{{.*}}, over = <b = 2>, kind = "max") : tensor<4x1xf32>
// CHECK: pd_op.sum(%{{.*}}, axis = [1], keepdim = true) : tensor<4x1xf32>
// CHECK: dist.all_reduce(%{{.*}}, over = <b = 2>) : tensor<4x1xf32>

// SENT-NOT: dist.all_gather
// SENT-NOT: dist.all_to_all

// RUN: pirkit-opt %s -p spmd-propagate,spmd-lower > %t
// RUN: filecheck %s < %t
// RUN: filecheck %s --check-prefix=SENT < %t

// Norms and logsumexp reduce before their last, nonlinear step.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "x", shape = [8, 64], dtype = float32) : tensor<8x64xf32>
    %1 = dist.shard_tensor(%0, placement = [a, b]) : tensor<8x64xf32>
    %2 = pd_op.p_norm(%1, axis = 1) : tensor<8xf32>
    %3 = pd_op.logsumexp(%1, axis = [1]) : tensor<8xf32>
    pd_op.fetch(%2, name = "out0")
    pd_op.fetch(%3, name = "out1", col = 1)
    func.return
  }
}

// CHECK: pd_op.sum(%{{.*}}, axis = [1]) : tensor<4xf32>
// CHECK: dist.all_reduce(%{{.*}}, over = <b = 2>) : tensor<4xf32>
// CHECK: pd_op.max(%{{.*}}, axis = [1]) : tensor<4xf32>
// CHECK: dist.all_reduce(%{{.*}}, over = <b = 2>, kind = "max") : tensor<4xf32>
// CHECK: pd_op.sum(%{{.*}}, axis = [1]) : tensor<4xf32>
// CHECK: dist.all_reduce(%{{.*}}, over = <b = 2>) : tensor<4xf32>

// SENT-NOT: dist.all_gather
// SENT-NOT: dist.all_to_all

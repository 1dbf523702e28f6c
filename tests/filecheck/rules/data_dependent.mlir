// RUN: pirkit-opt %s -p spmd-propagate,spmd-lower > %t
// RUN: filecheck %s < %t
// RUN: filecheck %s --check-prefix=SENT < %t

// A result whose size depends on the data needs the whole operand.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "x", shape = [8, 6], dtype = float32) : tensor<8x6xf32>
    %1 = dist.shard_tensor(%0, placement = [a, _]) : tensor<8x6xf32>
    %2 = pd_op.nonzero(%1) : tensor<?x2xi64>
    pd_op.fetch(%2, name = "out0")
    func.return
  }
}

// CHECK: dist.all_gather(%{{.*}}, over = <a = 2>, dim = 0) : tensor<8x6xf32>
// CHECK: pd_op.nonzero(%{{.*}}) : tensor<?x2xi64>

// SENT-NOT: dist.all_to_all
// SENT-NOT: dist.all_reduce

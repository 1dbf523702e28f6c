// RUN: pirkit-opt %s -p spmd-propagate,spmd-lower > %t
// RUN: filecheck %s < %t
// RUN: filecheck %s --check-prefix=SENT < %t

// Each rank draws its own part of the whole tensor's numbers.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "x", shape = [8, 6], dtype = float32) : tensor<8x6xf32>
    %1 = dist.shard_tensor(%0, placement = [a, _]) : tensor<8x6xf32>
    %2 = pd_op.bernoulli(%1) : tensor<8x6xf32>
    pd_op.fetch(%2, name = "out0")
    func.return
  }
}

// CHECK: dist.span(over = <a = 2>, size = 8) : tensor<i64>, tensor<i64>
// CHECK: pd_op.bernoulli(%{{.*}}, offset = [%{{.*}}, %{{.*}}]) : tensor<4x6xf32>

// SENT-NOT: dist.all_gather
// SENT-NOT: dist.all_to_all
// SENT-NOT: dist.all_reduce

// RUN: pirkit-opt %s -p spmd-propagate,spmd-lower > %t
// RUN: filecheck %s < %t
// RUN: filecheck %s --check-prefix=SENT < %t

// The index is needed whole, or x would be counted on every rank.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "x", shape = [10, 6], dtype = float32) : tensor<10x6xf32>
    %1 = dist.shard_tensor(%0, placement = [_, b]) : tensor<10x6xf32>
    %2 = pd_op.data(name = "i", shape = [8], dtype = int64) : tensor<8xi64>
    %3 = dist.shard_tensor(%2, placement = [a]) : tensor<8xi64>
    %4 = pd_op.data(name = "u", shape = [8, 6], dtype = float32) : tensor<8x6xf32>
    %5 = dist.shard_tensor(%4, placement = [_, b]) : tensor<8x6xf32>
    %6 = pd_op.scatter(%1, %3, %5) : tensor<10x6xf32>
    pd_op.fetch(%6, name = "out0")
    func.return
  }
}

// CHECK: dist.all_gather(%{{.*}}, over = <a = 2>, dim = 0) : tensor<8xi64>
// CHECK: pd_op.scatter(%{{.*}}, %{{.*}}, %{{.*}}) : tensor<10x3xf32>

// SENT-NOT: dist.all_to_all
// SENT-NOT: dist.all_reduce

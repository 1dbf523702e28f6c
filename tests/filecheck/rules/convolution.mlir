// RUN: pirkit-opt %s -p spmd-propagate,spmd-lower > %t
// RUN: filecheck %s < %t
// RUN: filecheck %s --check-prefix=SENT < %t

// Groups are dealt out to the ranks.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "x", shape = [2, 8, 5, 5], dtype = float32) : tensor<2x8x5x5xf32>
    %1 = dist.shard_tensor(%0, placement = [a, b, _, _]) : tensor<2x8x5x5xf32>
    %2 = pd_op.data(name = "w", shape = [8, 3, 3, 3], dtype = float32) : tensor<8x3x3x3xf32>
    %3 = dist.shard_tensor(%2, placement = [b, _, _, _]) : tensor<8x3x3x3xf32>
    %4 = pd_op.conv2d_transpose(%1, %3, groups = 4) : tensor<2x12x7x7xf32>
    pd_op.fetch(%4, name = "out0")
    func.return
  }
}

// CHECK: pd_op.conv2d_transpose(%{{.*}}, %{{.*}}, groups = 2) : tensor<1x6x7x7xf32>

// SENT-NOT: dist.all_gather
// SENT-NOT: dist.all_to_all
// SENT-NOT: dist.all_reduce

// RUN: pirkit-opt %s -p spmd-propagate,spmd-lower > %t
// RUN: filecheck %s < %t
// RUN: filecheck %s --check-prefix=SENT < %t

// Dimensions that an op leaves alone stay split.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "x", shape = [8, 4, 6], dtype = float32) : tensor<8x4x6xf32>
    %1 = dist.shard_tensor(%0, placement = [a, _, b]) : tensor<8x4x6xf32>
    %2 = pd_op.concat([%1, %1], axis = 1) : tensor<8x8x6xf32>
    %3 = pd_op.pad(%2, paddings = [0, 0, 1, 1, 0, 0]) : tensor<8x10x6xf32>
    %4 = pd_op.roll(%3, shifts = [1], axis = [1]) : tensor<8x10x6xf32>
    %5 = pd_op.strided_slice(%4, axes = [1], starts = [0], ends = [9], strides = [2]) : tensor<8x5x6xf32>
    pd_op.fetch(%5, name = "out0")
    func.return
  }
}

// CHECK: pd_op.concat([%{{.*}}, %{{.*}}], axis = 1) : tensor<4x8x3xf32>
// CHECK: pd_op.pad(%{{.*}}, paddings = [0, 0, 1, 1, 0, 0]) : tensor<4x10x3xf32>
// CHECK: pd_op.roll(%{{.*}}, shifts = [1], axis = [1]) : tensor<4x10x3xf32>
// CHECK: pd_op.strided_slice(%{{.*}}, axes = [1], starts = [0], ends = [9], strides = [2]) : tensor<4x5x3xf32>

// SENT-NOT: dist.all_gather
// SENT-NOT: dist.all_to_all
// SENT-NOT: dist.all_reduce

// RUN: pirkit-opt %s -p spmd-propagate,spmd-lower > %t
// RUN: filecheck %s < %t
// RUN: filecheck %s --check-prefix=SENT < %t

// Whole groups on a rank need no exchange. Split features exchange one statistic.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "x", shape = [2, 8, 3, 3], dtype = float32) : tensor<2x8x3x3xf32>
    %1 = dist.shard_tensor(%0, placement = [a, b, _, _]) : tensor<2x8x3x3xf32>
    %2 = pd_op.data(name = "s", shape = [8], dtype = float32) : tensor<8xf32>
    %3 = dist.shard_tensor(%2, placement = [b]) : tensor<8xf32>
    %4 = pd_op.data(name = "t", shape = [8, 64], dtype = float32) : tensor<8x64xf32>
    %5 = dist.shard_tensor(%4, placement = [a, b]) : tensor<8x64xf32>
    %6 = pd_op.data(name = "u", shape = [64], dtype = float32) : tensor<64xf32>
    %7 = dist.shard_tensor(%6, placement = [b]) : tensor<64xf32>
    %8, %9, %10 = pd_op.group_norm(%1, %3, groups = 4) : tensor<2x8x3x3xf32>, tensor<2x4xf32>, tensor<2x4xf32>
    %11, %12 = pd_op.rms_norm(%5, %7) : tensor<8x64xf32>, tensor<8xf32>
    pd_op.fetch(%8, name = "out0")
    pd_op.fetch(%11, name = "out1", col = 1)
    func.return
  }
}

// CHECK: pd_op.reshape(%{{.*}}, shape = [1, 2, 2]) : tensor<1x2x2xf32>
// CHECK: pd_op.reshape(%{{.*}}, shape = [1, 2, 2]) : tensor<1x2x2xf32>
// CHECK: pd_op.sum(%{{.*}}, axis = [1]) : tensor<4xf32>
// CHECK: dist.all_reduce(%{{.*}}, over = <b = 2>) : tensor<4xf32>

// SENT-NOT: dist.all_gather
// SENT-NOT: dist.all_to_all

// RUN: pirkit-opt %s -p spmd-propagate,spmd-lower > %t
// RUN: filecheck %s < %t
// RUN: filecheck %s --check-prefix=SENT < %t

// The leading dimension of a merged group stays split, and shapes become local.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "x", shape = [8, 4, 6], dtype = float32) : tensor<8x4x6xf32>
    %1 = dist.shard_tensor(%0, placement = [a, _, b]) : tensor<8x4x6xf32>
    %2 = pd_op.data(name = "y", shape = [1, 6], dtype = float32) : tensor<1x6xf32>
    %3 = dist.shard_tensor(%2, placement = [_, b]) : tensor<1x6xf32>
    %4 = pd_op.data(name = "z", shape = [8, 6], dtype = float32) : tensor<8x6xf32>
    %5 = dist.shard_tensor(%4, placement = [a, b]) : tensor<8x6xf32>
    %6 = pd_op.reshape(%1, shape = [32, 6]) : tensor<32x6xf32>
    %7 = pd_op.expand_as(%3, %5, target_shape = [8, 6]) : tensor<8x6xf32>
    pd_op.fetch(%6, name = "out0")
    pd_op.fetch(%7, name = "out1", col = 1)
    func.return
  }
}

// CHECK: pd_op.reshape(%{{.*}}, shape = [16, 3]) : tensor<16x3xf32>
// CHECK: pd_op.expand_as(%{{.*}}, %{{.*}}, target_shape = [4, 3]) : tensor<4x3xf32>

// SENT-NOT: dist.all_gather
// SENT-NOT: dist.all_to_all
// SENT-NOT: dist.all_reduce

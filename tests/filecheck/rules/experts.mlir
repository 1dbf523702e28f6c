// RUN: pirkit-opt %s -p spmd-propagate,spmd-lower > %t
// RUN: filecheck %s < %t
// RUN: filecheck %s --check-prefix=SENT < %t

// Tokens are combined where their weights are.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "x", shape = [16, 6], dtype = float32) : tensor<16x6xf32>
    %1 = dist.shard_tensor(%0, placement = [_, b]) : tensor<16x6xf32>
    %2 = pd_op.data(name = "w", shape = [8, 2], dtype = float32) : tensor<8x2xf32>
    %3 = dist.shard_tensor(%2, placement = [a, _]) : tensor<8x2xf32>
    %4 = pd_op.data(name = "i", shape = [8, 2], dtype = int32) : tensor<8x2xi32>
    %5 = dist.shard_tensor(%4, placement = [a, _]) : tensor<8x2xi32>
    %6 = pd_op.moe_combine(%1, %3, %5) : tensor<8x6xf32>
    pd_op.fetch(%6, name = "out0")
    func.return
  }
}

// CHECK: pd_op.moe_combine(%{{.*}}, %{{.*}}, %{{.*}}) : tensor<4x3xf32>

// SENT-NOT: dist.all_gather
// SENT-NOT: dist.all_to_all
// SENT-NOT: dist.all_reduce

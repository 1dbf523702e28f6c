// RUN: pirkit-opt %s -p spmd-propagate,spmd-lower > %t
// RUN: filecheck %s < %t
// RUN: filecheck %s --check-prefix=SENT < %t

// A split inner dimension gives a partial sum, and a bias is added once.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "x", shape = [8, 6], dtype = float32) : tensor<8x6xf32>
    %1 = dist.shard_tensor(%0, placement = [a, b]) : tensor<8x6xf32>
    %2 = pd_op.data(name = "w", shape = [6, 4], dtype = float32) : tensor<6x4xf32>
    %3 = dist.shard_tensor(%2, placement = [b, _]) : tensor<6x4xf32>
    %4 = pd_op.data(name = "b", shape = [4], dtype = float32) : tensor<4xf32>
    %5 = dist.shard_tensor(%4, placement = [_]) : tensor<4xf32>
    %6 = pd_op.linear_v2(%1, %3, %5) : tensor<8x4xf32>
    pd_op.fetch(%6, name = "out0")
    func.return
  }
}

// CHECK: pd_op.matmul(%{{.*}}, %{{.*}}) : tensor<4x4xf32>
// CHECK: dist.all_reduce(%{{.*}}, over = <b = 2>) : tensor<4x4xf32>
// CHECK: pd_op.add(%{{.*}}, %{{.*}}) : tensor<4x4xf32>

// SENT-NOT: dist.all_gather
// SENT-NOT: dist.all_to_all

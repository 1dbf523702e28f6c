// RUN: pirkit-opt %s --split-input-file -p spmd-propagate,spmd-lower | filecheck %s

// A reshape that merges the batch runs on each rank's samples.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2>} {
    %0 = pd_op.data(name = "x", shape = [-1, 4, 8], dtype = float32) : tensor<?x4x8xf32>
    %1 = dist.shard_tensor(%0, placement = [a, _, _]) : tensor<?x4x8xf32>
    %2 = pd_op.reshape(%1, shape = [-1, 8]) : tensor<?x8xf32>
    pd_op.fetch(%2, name = "out0")
    func.return
  }
}

// CHECK-LABEL: func.func
// CHECK-NEXT: pd_op.data
// CHECK-NEXT: pd_op.reshape(%0, shape = [-1, 8])
// CHECK-NEXT: pd_op.fetch({{.*}}[a, _]

// -----

// One that parts an input's rows cannot know that each rank has whole samples.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2>} {
    %0 = pd_op.data(name = "x", shape = [-1, 8], dtype = float32) : tensor<?x8xf32>
    %1 = dist.shard_tensor(%0, placement = [a, _]) : tensor<?x8xf32>
    %2 = pd_op.reshape(%1, shape = [-1, 4, 8]) : tensor<?x4x8xf32>
    pd_op.fetch(%2, name = "out0")
    func.return
  }
}

// CHECK-LABEL: func.func
// CHECK: dist.all_gather
// CHECK-NEXT: pd_op.reshape

// -----

// Causal attention over a split sequence runs on a share of the heads.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2>} {
    %0 = pd_op.data(name = "x", shape = [1, 8, 2, 4], dtype = float32) : tensor<1x8x2x4xf32>
    %1 = dist.shard_tensor(%0, placement = [_, a, _, _]) : tensor<1x8x2x4xf32>
    %2, %3, %4, %5 = pd_op.flash_attn(%1, %1, %1, causal = true) : tensor<1x8x2x4xf32>, tensor<0xf32>, tensor<1x2x8xf32>, tensor<2xi64>
    pd_op.fetch(%2, name = "out0")
    func.return
  }
}

// CHECK-LABEL: func.func
// CHECK: dist.all_to_all(%0, over = <a = 2>, split_dim = 2, concat_dim = 1) : tensor<1x8x1x4xf32>
// CHECK-NEXT: pd_op.flash_attn({{.*}}causal = true)
// CHECK-NEXT: dist.all_to_all({{.*}}split_dim = 1, concat_dim = 2) : tensor<1x4x2x4xf32>

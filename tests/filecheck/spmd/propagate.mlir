// RUN: pirkit-opt %s --split-input-file -p spmd-propagate | filecheck %s

// Ops and types stay as they are. The weight follows x, and the sum is finished before the relu.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "x", shape = [8, 6], dtype = float32) : tensor<8x6xf32>
    %1 = pd_op.data(name = "w", shape = [6, 4], dtype = float32) : tensor<6x4xf32>
    %2 = dist.shard_tensor(%0, placement = [a, b]) : tensor<8x6xf32>
    %3 = pd_op.matmul(%2, %1) : tensor<8x4xf32>
    %4 = pd_op.relu(%3) : tensor<8x4xf32>
    pd_op.fetch(%4, name = "out0")
    func.return
  }
}

// CHECK-LABEL: func.func
// CHECK-NEXT: pd_op.data({{.*}}#dist.op<() -> ([a, b])>} : tensor<8x6xf32>
// CHECK-NEXT: pd_op.data({{.*}}#dist.op<() -> ([b, _])>} : tensor<6x4xf32>
// CHECK-NEXT: dist.shard_tensor({{.*}}#dist.op<([a, b]) -> ([a, b])>
// CHECK-NEXT: pd_op.matmul({{.*}}#dist.op<([a, b], [b, _]) -> ([a, _] sum(b))>} : tensor<8x4xf32>
// CHECK-NEXT: pd_op.relu({{.*}}#dist.op<([a, _]) -> ([a, _])>
// CHECK-NEXT: pd_op.fetch({{.*}}#dist.op<([a, _]) -> ()>
// CHECK-NEXT: func.return

// -----

// An annotation on the result reaches the inputs.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "x", shape = [8, 6], dtype = float32) : tensor<8x6xf32>
    %1 = pd_op.data(name = "w", shape = [6, 4], dtype = float32) : tensor<6x4xf32>
    %2 = pd_op.matmul(%0, %1) : tensor<8x4xf32>
    %3 = pd_op.tanh(%2) : tensor<8x4xf32>
    %4 = dist.shard_tensor(%3, placement = [a, b]) : tensor<8x4xf32>
    pd_op.fetch(%4, name = "out0")
    func.return
  }
}

// CHECK-LABEL: func.func
// CHECK-NEXT: pd_op.data({{.*}}#dist.op<() -> ([a, _])>
// CHECK-NEXT: pd_op.data({{.*}}#dist.op<() -> ([_, b])>
// CHECK-NEXT: pd_op.matmul({{.*}}#dist.op<([a, _], [_, b]) -> ([a, b])>
// CHECK-NEXT: pd_op.tanh({{.*}}#dist.op<([a, b]) -> ([a, b])>

// -----

// A gradient is partial over the batch's axis, and the optimizer's state follows its parameter.

builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<a = 2, b = 2>} {
    %0 = pd_op.data(name = "x", shape = [8, 6], dtype = float32) : tensor<8x6xf32>
    %1 = pd_op.parameter(name = "w", shape = [6, 4], dtype = float32) : tensor<6x4xf32>
    %2 = pd_op.data(name = "velocity", shape = [6, 4], dtype = float32, persistable = true) : tensor<6x4xf32>
    %3 = pd_op.full(shape = [1], value = 0.5) : tensor<1xf32>
    %4 = dist.shard_tensor(%1, placement = [_, b]) : tensor<6x4xf32>
    %5 = dist.shard_tensor(%0, placement = [a, _]) : tensor<8x6xf32>
    %6 = pd_op.matmul(%5, %4) : tensor<8x4xf32>
    %7 = pd_op.sum(%6) : tensor<f32>
    %8 = pd_op.full_like(%7, value = 1.0) : tensor<f32>
    %9 = pd_op.sum_grad(%6, %8) : tensor<8x4xf32>
    %10, %11 = pd_op.matmul_grad(%5, %4, %9) : tensor<8x6xf32>, tensor<6x4xf32>
    %12, %13, %14 = pd_op.momentum(%4, %11, %2, %3, mu = 0.5) : tensor<6x4xf32>, tensor<6x4xf32>, none
    pd_op.write_back(%12, name = "w")
    pd_op.write_back(%13, name = "velocity")
    pd_op.fetch(%7, name = "out0")
    func.return
  }
}

// CHECK-LABEL: func.func
// CHECK: name = "velocity"{{.*}}#dist.op<() -> ([_, b])>
// CHECK: pd_op.sum_grad({{.*}}#dist.op<([a, b], []) -> ([a, b])>
// CHECK-NEXT: pd_op.matmul_grad({{.*}}#dist.op<([a, _], [_, b], [a, b]) -> ([a, _] sum(b), [_, b] sum(a))>
// CHECK-NEXT: pd_op.momentum({{.*}}#dist.op<([_, b], [_, b], [_, b], [_]) -> ([_, b], [_, b], none)>
// CHECK-NEXT: pd_op.write_back({{.*}}#dist.op<([_, b]) -> ()>
// CHECK-NEXT: pd_op.write_back({{.*}}#dist.op<([_, b]) -> ()>

// RUN: pirkit-opt %s --split-input-file --check -p multihead_matmul_fuse_pass | filecheck %s

// One projection for q, k and v.
// CHECK-LABEL: func.func
// CHECK: pd_op.multihead_matmul({{.*}}alpha = 0.5, head_number = 2)
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [2, 5, 8], dtype = float32) : tensor<2x5x8xf32>
  %1 = pd_op.parameter(name = "w0", shape = [8, 24], dtype = float32) : tensor<8x24xf32>
  %2 = pd_op.matmul(%0, %1) : tensor<2x5x24xf32>
  %3 = pd_op.parameter(name = "w1", shape = [24], dtype = float32) : tensor<24xf32>
  %4 = pd_op.add(%2, %3) : tensor<2x5x24xf32>
  %5 = pd_op.reshape(%4, shape = [2, 5, 3, 2, 4]) : tensor<2x5x3x2x4xf32>
  %6 = pd_op.transpose(%5, perm = [2, 0, 3, 1, 4]) : tensor<3x2x2x5x4xf32>
  %7 = pd_op.slice(%6, axes = [0], starts = [0], ends = [1], decrease_axis = [0]) : tensor<2x2x5x4xf32>
  %8 = pd_op.slice(%6, axes = [0], starts = [1], ends = [2], decrease_axis = [0]) : tensor<2x2x5x4xf32>
  %9 = pd_op.slice(%6, axes = [0], starts = [2], ends = [3], decrease_axis = [0]) : tensor<2x2x5x4xf32>
  %10 = pd_op.matmul(%7, %8, transpose_y = true) : tensor<2x2x5x5xf32>
  %11 = pd_op.scale(%10, scale = 0.5) : tensor<2x2x5x5xf32>
  %12 = pd_op.softmax(%11) : tensor<2x2x5x5xf32>
  %13 = pd_op.matmul(%12, %9) : tensor<2x2x5x4xf32>
  %14 = pd_op.transpose(%13, perm = [0, 2, 1, 3]) : tensor<2x5x2x4xf32>
  %15 = pd_op.reshape(%14, shape = [2, 5, 8]) : tensor<2x5x8xf32>
  pd_op.fetch(%15, name = "out0")
  func.return
}

// -----

// A softmax over the queries.
// CHECK-LABEL: func.func
// CHECK-NOT: pd_op.multihead_matmul
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [2, 5, 8], dtype = float32) : tensor<2x5x8xf32>
  %1 = pd_op.parameter(name = "w0", shape = [8, 24], dtype = float32) : tensor<8x24xf32>
  %2 = pd_op.matmul(%0, %1) : tensor<2x5x24xf32>
  %3 = pd_op.parameter(name = "w1", shape = [24], dtype = float32) : tensor<24xf32>
  %4 = pd_op.add(%2, %3) : tensor<2x5x24xf32>
  %5 = pd_op.reshape(%4, shape = [2, 5, 3, 2, 4]) : tensor<2x5x3x2x4xf32>
  %6 = pd_op.transpose(%5, perm = [2, 0, 3, 1, 4]) : tensor<3x2x2x5x4xf32>
  %7 = pd_op.slice(%6, axes = [0], starts = [0], ends = [1], decrease_axis = [0]) : tensor<2x2x5x4xf32>
  %8 = pd_op.slice(%6, axes = [0], starts = [1], ends = [2], decrease_axis = [0]) : tensor<2x2x5x4xf32>
  %9 = pd_op.slice(%6, axes = [0], starts = [2], ends = [3], decrease_axis = [0]) : tensor<2x2x5x4xf32>
  %10 = pd_op.matmul(%7, %8, transpose_y = true) : tensor<2x2x5x5xf32>
  %11 = pd_op.scale(%10, scale = 0.5) : tensor<2x2x5x5xf32>
  %12 = pd_op.softmax(%11, axis = 2) : tensor<2x2x5x5xf32>
  %13 = pd_op.matmul(%12, %9) : tensor<2x2x5x4xf32>
  %14 = pd_op.transpose(%13, perm = [0, 2, 1, 3]) : tensor<2x5x2x4xf32>
  %15 = pd_op.reshape(%14, shape = [2, 5, 8]) : tensor<2x5x8xf32>
  pd_op.fetch(%15, name = "out0")
  func.return
}

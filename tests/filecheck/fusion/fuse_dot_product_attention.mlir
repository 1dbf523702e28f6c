// RUN: pirkit-opt %s --split-input-file --check -p fuse_dot_product_attention | filecheck %s

// The transposes, the scale and the mask all go into one op.
// CHECK-LABEL: func.func
// CHECK-NOT: pd_op.transpose
// CHECK: pd_op.fused_dot_product_attention(%0, %1, %2, %3,
// CHECK-SAME: scaling_factor = 0.5
// CHECK: pd_op.fused_dot_product_attention_grad(
// CHECK-NEXT: pd_op.fetch
func.func @main() {
  %0 = pd_op.data(name = "q", shape = [2, 5, 3, 4], dtype = float32) : tensor<2x5x3x4xf32>
  %1 = pd_op.data(name = "k", shape = [2, 5, 3, 4], dtype = float32) : tensor<2x5x3x4xf32>
  %2 = pd_op.data(name = "v", shape = [2, 5, 3, 4], dtype = float32) : tensor<2x5x3x4xf32>
  %3 = pd_op.data(name = "mask", shape = [2, 1, 5, 5], dtype = float32) : tensor<2x1x5x5xf32>
  %4 = pd_op.transpose(%0, perm = [0, 2, 1, 3]) : tensor<2x3x5x4xf32>
  %5 = pd_op.transpose(%1, perm = [0, 2, 1, 3]) : tensor<2x3x5x4xf32>
  %6 = pd_op.matmul(%4, %5, transpose_y = true) : tensor<2x3x5x5xf32>
  %7 = pd_op.scale(%6, scale = 0.5) : tensor<2x3x5x5xf32>
  %8 = pd_op.add(%7, %3) : tensor<2x3x5x5xf32>
  %9 = pd_op.softmax(%8) : tensor<2x3x5x5xf32>
  %10 = pd_op.transpose(%2, perm = [0, 2, 1, 3]) : tensor<2x3x5x4xf32>
  %11 = pd_op.matmul(%9, %10) : tensor<2x3x5x4xf32>
  %12 = pd_op.transpose(%11, perm = [0, 2, 1, 3]) : tensor<2x5x3x4xf32>
  %13 = pd_op.data(name = "out_grad", shape = [2, 5, 3, 4], dtype = float32) : tensor<2x5x3x4xf32>
  %14 = pd_op.transpose_grad(%13, perm = [0, 2, 1, 3]) : tensor<2x3x5x4xf32>
  %15, %16 = pd_op.matmul_grad(%9, %10, %14) : tensor<2x3x5x5xf32>, tensor<2x3x5x4xf32>
  %17 = pd_op.transpose_grad(%16, perm = [0, 2, 1, 3]) : tensor<2x5x3x4xf32>
  %18 = pd_op.softmax_grad(%9, %15) : tensor<2x3x5x5xf32>
  %19, %20 = pd_op.add_grad(%7, %3, %18) : tensor<2x3x5x5xf32>, tensor<2x1x5x5xf32>
  %21 = pd_op.scale(%19, scale = 0.5) : tensor<2x3x5x5xf32>
  %22, %23 = pd_op.matmul_grad(%4, %5, %21, transpose_y = true) : tensor<2x3x5x4xf32>, tensor<2x3x5x4xf32>
  %24 = pd_op.transpose_grad(%23, perm = [0, 2, 1, 3]) : tensor<2x5x3x4xf32>
  %25 = pd_op.transpose_grad(%22, perm = [0, 2, 1, 3]) : tensor<2x5x3x4xf32>
  pd_op.fetch(%12, name = "out0")
  pd_op.fetch(%25, name = "out1", col = 1)
  pd_op.fetch(%24, name = "out2", col = 2)
  pd_op.fetch(%17, name = "out3", col = 3)
  func.return
}

// -----

// A softmax over the queries is not attention.
// CHECK-LABEL: func.func
// CHECK-NOT: pd_op.fused
// CHECK: pd_op.softmax
// CHECK-NOT: pd_op.fused
// CHECK: func.return
func.func @main() {
  %0 = pd_op.data(name = "q", shape = [2, 5, 3, 4], dtype = float32) : tensor<2x5x3x4xf32>
  %1 = pd_op.data(name = "k", shape = [2, 5, 3, 4], dtype = float32) : tensor<2x5x3x4xf32>
  %2 = pd_op.data(name = "v", shape = [2, 5, 3, 4], dtype = float32) : tensor<2x5x3x4xf32>
  %3 = pd_op.data(name = "mask", shape = [2, 1, 5, 5], dtype = float32) : tensor<2x1x5x5xf32>
  %4 = pd_op.transpose(%0, perm = [0, 2, 1, 3]) : tensor<2x3x5x4xf32>
  %5 = pd_op.transpose(%1, perm = [0, 2, 1, 3]) : tensor<2x3x5x4xf32>
  %6 = pd_op.matmul(%4, %5, transpose_y = true) : tensor<2x3x5x5xf32>
  %7 = pd_op.scale(%6, scale = 0.5) : tensor<2x3x5x5xf32>
  %8 = pd_op.add(%7, %3) : tensor<2x3x5x5xf32>
  %9 = pd_op.softmax(%8, axis = 2) : tensor<2x3x5x5xf32>
  %10 = pd_op.transpose(%2, perm = [0, 2, 1, 3]) : tensor<2x3x5x4xf32>
  %11 = pd_op.matmul(%9, %10) : tensor<2x3x5x4xf32>
  %12 = pd_op.transpose(%11, perm = [0, 2, 1, 3]) : tensor<2x5x3x4xf32>
  pd_op.fetch(%12, name = "out0")
  func.return
}

// RUN: pirkit-opt %s --split-input-file --check -p fused_attention | filecheck %s

// A pre-norm block with a packed projection.
// CHECK-LABEL: func.func
// CHECK-NOT: pd_op.layer_norm
// CHECK: pd_op.fused_attention(%0, none, none, %1, none, none, %3, %2,
// CHECK-SAME: num_heads = 2, transpose_qkv_wb = true, pre_layer_norm = true
// CHECK-NEXT: pd_op.fetch
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [2, 5, 8], dtype = float32) : tensor<2x5x8xf32>
  %1 = pd_op.data(name = "w", shape = [8, 24], dtype = float32) : tensor<8x24xf32>
  %2 = pd_op.data(name = "out_weight", shape = [8, 8], dtype = float32) : tensor<8x8xf32>
  %3 = pd_op.data(name = "mask", shape = [2, 1, 5, 5], dtype = float32) : tensor<2x1x5x5xf32>
  %4, %5, %6 = pd_op.layer_norm(%0, begin_norm_axis = 2) : tensor<2x5x8xf32>, tensor<2x5xf32>, tensor<2x5xf32>
  %7 = pd_op.matmul(%4, %1) : tensor<2x5x24xf32>
  %8 = pd_op.reshape(%7, shape = [2, 5, 3, 2, 4]) : tensor<2x5x3x2x4xf32>
  %9 = pd_op.transpose(%8, perm = [2, 0, 3, 1, 4]) : tensor<3x2x2x5x4xf32>
  %10, %11, %12 = pd_op.unbind(%9) : [tensor<2x2x5x4xf32>, tensor<2x2x5x4xf32>, tensor<2x2x5x4xf32>]
  %13 = pd_op.scale(%10, scale = 0.5) : tensor<2x2x5x4xf32>
  %14 = pd_op.matmul(%13, %11, transpose_y = true) : tensor<2x2x5x5xf32>
  %15 = pd_op.add(%14, %3) : tensor<2x2x5x5xf32>
  %16 = pd_op.softmax(%15) : tensor<2x2x5x5xf32>
  %17 = pd_op.matmul(%16, %12) : tensor<2x2x5x4xf32>
  %18 = pd_op.transpose(%17, perm = [0, 2, 1, 3]) : tensor<2x5x2x4xf32>
  %19 = pd_op.reshape(%18, shape = [2, 5, 8]) : tensor<2x5x8xf32>
  %20 = pd_op.matmul(%19, %2) : tensor<2x5x8xf32>
  %21 = pd_op.add(%0, %20) : tensor<2x5x8xf32>
  pd_op.fetch(%21, name = "out0")
  func.return
}

// -----

// The fused grad op gives no gradient for the mask.
// CHECK-LABEL: func.func
// CHECK-NOT: pd_op.fused
// CHECK: pd_op.softmax_grad
// CHECK-NOT: pd_op.fused
// CHECK: func.return
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [2, 5, 8], dtype = float32) : tensor<2x5x8xf32>
  %1 = pd_op.data(name = "w", shape = [8, 24], dtype = float32) : tensor<8x24xf32>
  %2 = pd_op.data(name = "out_weight", shape = [8, 8], dtype = float32) : tensor<8x8xf32>
  %3 = pd_op.data(name = "mask", shape = [2, 1, 5, 5], dtype = float32) : tensor<2x1x5x5xf32>
  %4, %5, %6 = pd_op.layer_norm(%0, begin_norm_axis = 2) : tensor<2x5x8xf32>, tensor<2x5xf32>, tensor<2x5xf32>
  %7 = pd_op.matmul(%4, %1) : tensor<2x5x24xf32>
  %8 = pd_op.reshape(%7, shape = [2, 5, 3, 2, 4]) : tensor<2x5x3x2x4xf32>
  %9 = pd_op.transpose(%8, perm = [2, 0, 3, 1, 4]) : tensor<3x2x2x5x4xf32>
  %10, %11, %12 = pd_op.unbind(%9) : [tensor<2x2x5x4xf32>, tensor<2x2x5x4xf32>, tensor<2x2x5x4xf32>]
  %13 = pd_op.scale(%10, scale = 0.5) : tensor<2x2x5x4xf32>
  %14 = pd_op.matmul(%13, %11, transpose_y = true) : tensor<2x2x5x5xf32>
  %15 = pd_op.add(%14, %3) : tensor<2x2x5x5xf32>
  %16 = pd_op.softmax(%15) : tensor<2x2x5x5xf32>
  %17 = pd_op.matmul(%16, %12) : tensor<2x2x5x4xf32>
  %18 = pd_op.transpose(%17, perm = [0, 2, 1, 3]) : tensor<2x5x2x4xf32>
  %19 = pd_op.reshape(%18, shape = [2, 5, 8]) : tensor<2x5x8xf32>
  %20 = pd_op.matmul(%19, %2) : tensor<2x5x8xf32>
  %21 = pd_op.add(%0, %20) : tensor<2x5x8xf32>
  %22 = pd_op.data(name = "out_grad", shape = [2, 5, 8], dtype = float32) : tensor<2x5x8xf32>
  %23, %24 = pd_op.add_grad(%0, %20, %22) : tensor<2x5x8xf32>, tensor<2x5x8xf32>
  %25, %26 = pd_op.matmul_grad(%19, %2, %24) : tensor<2x5x8xf32>, tensor<8x8xf32>
  %27 = pd_op.reshape_grad(%18, %25) : tensor<2x5x2x4xf32>
  %28 = pd_op.transpose_grad(%27, perm = [0, 2, 1, 3]) : tensor<2x2x5x4xf32>
  %29, %30 = pd_op.matmul_grad(%16, %12, %28) : tensor<2x2x5x5xf32>, tensor<2x2x5x4xf32>
  %31 = pd_op.softmax_grad(%16, %29) : tensor<2x2x5x5xf32>
  %32, %33 = pd_op.add_grad(%14, %3, %31) : tensor<2x2x5x5xf32>, tensor<2x1x5x5xf32>
  pd_op.fetch(%21, name = "out0")
  pd_op.fetch(%33, name = "out1", col = 1)
  func.return
}

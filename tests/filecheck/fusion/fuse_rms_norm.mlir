// RUN: pirkit-opt %s --split-input-file --check -p fuse_rms_norm | filecheck %s

// The casts around the statistics go.
// CHECK-LABEL: func.func
// CHECK-NOT: pd_op.cast
// CHECK: pd_op.rms_norm(%0, %1, normalized_shape = [4]
// CHECK-NEXT: pd_op.fetch
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [2, 4], dtype = float16) : tensor<2x4xf16>
  %1 = pd_op.data(name = "w", shape = [4], dtype = float16) : tensor<4xf16>
  %2 = pd_op.cast(%0, dtype = float32) : tensor<2x4xf32>
  %3 = pd_op.cast(%0, dtype = float32) : tensor<2x4xf32>
  %4 = pd_op.pow(%2, y = 2.0) : tensor<2x4xf32>
  %5 = pd_op.mean(%4, axis = [-1], keepdim = true) : tensor<2x1xf32>
  %6 = pd_op.scale(%5, bias = 1.0e-06 : f64) : tensor<2x1xf32>
  %7 = pd_op.rsqrt(%6) : tensor<2x1xf32>
  %8 = pd_op.multiply(%3, %7) : tensor<2x4xf32>
  %9 = pd_op.cast(%8, dtype = float16) : tensor<2x4xf16>
  %10 = pd_op.multiply(%9, %1) : tensor<2x4xf16>
  pd_op.fetch(%10, name = "out0")
  func.return
}

// -----

// A mean over the batch is another norm.
// CHECK-LABEL: func.func
// CHECK-NOT: pd_op.rms_norm
// CHECK: func.return
func.func @main() {
  %0 = pd_op.data(name = "x", shape = [2, 4], dtype = float16) : tensor<2x4xf16>
  %1 = pd_op.data(name = "w", shape = [4], dtype = float16) : tensor<4xf16>
  %2 = pd_op.cast(%0, dtype = float32) : tensor<2x4xf32>
  %3 = pd_op.cast(%0, dtype = float32) : tensor<2x4xf32>
  %4 = pd_op.pow(%2, y = 2.0) : tensor<2x4xf32>
  %5 = pd_op.mean(%4, axis = [0], keepdim = true) : tensor<1x4xf32>
  %6 = pd_op.scale(%5, bias = 1.0e-06 : f64) : tensor<1x4xf32>
  %7 = pd_op.rsqrt(%6) : tensor<1x4xf32>
  %8 = pd_op.multiply(%3, %7) : tensor<2x4xf32>
  %9 = pd_op.cast(%8, dtype = float16) : tensor<2x4xf16>
  %10 = pd_op.multiply(%9, %1) : tensor<2x4xf16>
  pd_op.fetch(%10, name = "out0")
  func.return
}

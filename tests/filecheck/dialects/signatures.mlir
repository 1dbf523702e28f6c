// RUN: pirkit-opt %s --split-input-file -p fuse-gemm-epilogue --verify-diagnostics | filecheck %s

// CHECK: func.func @linear(%x: tensor<4x8xf32>, %w_1: tensor<8x6xf32>, %b: tensor<6xf32> {name = "the bias"}) -> tensor<4x6xf32> {
// CHECK-NEXT: %0, %1 = pd_op.fused_gemm_epilogue(%x, %w_1, %b)
// CHECK-NEXT: func.return %0 : tensor<4x6xf32>
func.func @linear(%x: tensor<4x8xf32>, %w_1: tensor<8x6xf32>, %b: tensor<6xf32> {name = "the bias"}) -> tensor<4x6xf32> {
  %y = pd_op.matmul(%x, %w_1) : tensor<4x6xf32>
  %z = pd_op.add(%y, %b) : tensor<4x6xf32>
  return %z : tensor<4x6xf32>
}

// -----

// A result is a reader, so the product must stay.
// CHECK: func.func @product_is_returned
// CHECK-NEXT: %y = pd_op.matmul
// CHECK-NEXT: %z = pd_op.add
// CHECK-NEXT: func.return %y, %z
func.func @product_is_returned(%x: tensor<4x8xf32>, %w: tensor<8x6xf32>, %b: tensor<6xf32>) -> (tensor<4x6xf32>, tensor<4x6xf32>) {
  %y = pd_op.matmul(%x, %w) : tensor<4x6xf32>
  %z = pd_op.add(%y, %b) : tensor<4x6xf32>
  return %y, %z : tensor<4x6xf32>, tensor<4x6xf32>
}

// -----

func.func @wrong_result(%x: tensor<2xf32>) -> tensor<3xf32> {
  // expected-error @+1 {{func.return}}
  return %x : tensor<2xf32>
}

// -----

// expected-error @below {{the name 'x' is used twice}}
func.func @one_name_twice(%x: tensor<2xf32>, %y: tensor<2xf32> {name = "x"}) {
  return
}

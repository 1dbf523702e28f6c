// RUN: pirkit-opt %s --split-input-file --verify-diagnostics | filecheck %s

// CHECK: invalid.mlir:5:3: pd_op.matmul: cannot multiply 2x3 by 2x3: the inner sizes are 3 and 2
func.func @main(%x: tensor<2x3xf32>) {
  %y = pd_op.matmul(%x, %x) : tensor<2x3xf32>
  func.return
}

// -----

// CHECK: invalid.mlir:13:3: pd_op.sum: result 0 is declared tensor<2xf32>, but is tensor<3xf32>
func.func @main(%x: tensor<2x3xf32>) {
  %y = pd_op.sum(%x, axis = [0]) : tensor<2xf32>
  func.return
}

// -----

// CHECK: there is no op pd_op.sofmax; did you mean 'pd_op.softmax'
func.func @main(%x: tensor<2xf32>) {
  %y = pd_op.sofmax(%x) : tensor<2xf32>
  func.return
}

// -----

// CHECK: attribute axes does not exist; did you mean 'axis'
func.func @main(%x: tensor<2xf32>) {
  %y = pd_op.softmax(%x, axes = 0) : tensor<2xf32>
  func.return
}

// -----

// CHECK: operand x must be a floating-point tensor
func.func @main(%x: tensor<2xi64>) {
  %y = pd_op.softmax(%x) : tensor<2xi64>
  func.return
}

// -----

// CHECK: pd_op.relu: operand 0 is used before it is defined
func.func @main() {
  %a = "pd_op.relu"(%b) : (tensor<2xf32>) -> tensor<2xf32>
  %b = "pd_op.relu"(%a) : (tensor<2xf32>) -> tensor<2xf32>
  func.return
}

// -----

// CHECK: pd_op.if: the condition must be one boolean
func.func @main(%x: tensor<2xi1>) {
  pd_op.if(%x) {
    pd_op.yield()
  } else {
    pd_op.yield()
  }
  func.return
}

// -----

// CHECK: dist.all_reduce: the group <dp = 4> does not fit the mesh <dp = 2>
func.func @main(%x: tensor<2xf32>) attributes {mesh = #dist.mesh<dp = 2>, local} {
  %y = dist.all_reduce(%x, over = <dp = 4>) : tensor<2xf32>
  func.return
}

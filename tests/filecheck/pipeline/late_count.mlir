// RUN: pirkit-opt %s -p 'pipeline-scheduler-1F1B{num_micro_batches=2}' | filecheck %s

// The count of positive losses is summed like the loss, and divides the summed gradients.
// CHECK-NOT: dist.job P
// CHECK: dist.job B(stage = 1, chunk = 0)
// CHECK-NOT: pd_op.divide
// CHECK: dist.job O(stage = 1, chunk = 0)
// CHECK: pd_op.divide
// CHECK: pd_op.multiply({{.*}}) : tensor<4x4xf32>
// CHECK: pd_op.sgd
func.func @main() attributes {mesh = #dist.mesh<pp = 2>} {
  %x = pd_op.data(name = "x", shape = [8, 4], dtype = float32) : tensor<8x4xf32>
  %a = pd_op.parameter(name = "a", shape = [4, 4], dtype = float32) : tensor<4x4xf32>
  %b = pd_op.parameter(name = "b", shape = [4, 4], dtype = float32) : tensor<4x4xf32>
  %lr = pd_op.data(name = "lr", shape = [], dtype = float32, persistable = true) : tensor<f32>
  %h = pd_op.matmul(%x, %a) : tensor<8x4xf32>
  %y = pd_op.matmul(%h, %b) : tensor<8x4xf32>
  %zero = pd_op.full(shape = [], value = 0.0) : tensor<f32>
  %kept = pd_op.greater_than(%y, %zero) : tensor<8x4xi1>
  %mask = pd_op.cast(%kept, dtype = float32) : tensor<8x4xf32>
  %count = pd_op.sum(%mask) : tensor<f32>
  %total = pd_op.sum(%y) : tensor<f32>
  %loss = pd_op.divide(%total, %count) : tensor<f32>
  %one = pd_op.full_like(%loss, value = 1.0) : tensor<f32>
  %dtotal, %dcount = pd_op.divide_grad(%total, %count, %loss, %one) : tensor<f32>, none
  %dy = pd_op.sum_grad(%y, %dtotal) : tensor<8x4xf32>
  %dh, %db = pd_op.matmul_grad(%h, %b, %dy) : tensor<8x4xf32>, tensor<4x4xf32>
  %dx, %da = pd_op.matmul_grad(%x, %a, %dh) : none, tensor<4x4xf32>
  %a1, %ma = pd_op.sgd(%a, %lr, %da) : tensor<4x4xf32>, none
  %b1, %mb = pd_op.sgd(%b, %lr, %db) : tensor<4x4xf32>, none
  pd_op.write_back(%a1, name = "a")
  pd_op.write_back(%b1, name = "b")
  pd_op.fetch(%loss, name = "loss")
  func.return
}

builtin.module {
  func.func @main() {
    %0 = pd_op.data(name = "learning_rate_0", shape = [], dtype = float32, persistable = true, initial = [0.1 : f64]) {op_role = 2 : i32, stop_gradient = [true]} : tensor<f32>
    %1 = pd_op.data(name = "table_velocity_0", shape = [8, 4], dtype = float32, persistable = true, initial = [0.0]) {op_role = 2 : i32, stop_gradient = [true]} : tensor<8x4xf32>
    %2 = pd_op.data(name = "up.weight_velocity_0", shape = [4, 6], dtype = float32, persistable = true, initial = [0.0]) {op_role = 2 : i32, stop_gradient = [true]} : tensor<4x6xf32>
    %3 = pd_op.data(name = "up.bias_velocity_0", shape = [6], dtype = float32, persistable = true, initial = [0.0]) {op_role = 2 : i32, stop_gradient = [true]} : tensor<6xf32>
    %4 = pd_op.data(name = "head.weight_velocity_0", shape = [6, 1], dtype = float32, persistable = true, initial = [0.0]) {op_role = 2 : i32, stop_gradient = [true]} : tensor<6x1xf32>
    %5 = pd_op.data(name = "ids", shape = [4, 2], dtype = int64) {stop_gradient = [true]} : tensor<4x2xi64>
    %6 = pd_op.parameter(name = "table", shape = [8, 4], dtype = float32) : tensor<8x4xf32>
    %7 = pd_op.parameter(name = "up.weight", shape = [4, 6], dtype = float32) : tensor<4x6xf32>
    %8 = pd_op.parameter(name = "up.bias", shape = [6], dtype = float32) : tensor<6xf32>
    %9 = pd_op.parameter(name = "head.weight", shape = [6, 1], dtype = float32) : tensor<6x1xf32>
    %10 = pd_op.data(name = "label", shape = [4, 1], dtype = float32) {stop_gradient = [true]} : tensor<4x1xf32>
    %11 = pd_op.embedding(%5, %6) : tensor<4x2x4xf32>
    %12 = pd_op.sum(%11, axis = [1]) : tensor<4x4xf32>
    %13 = pd_op.matmul(%12, %7) : tensor<4x6xf32>
    %14 = pd_op.add(%13, %8) : tensor<4x6xf32>
    %15 = pd_op.relu(%14) : tensor<4x6xf32>
    %16 = pd_op.matmul(%15, %9) : tensor<4x1xf32>
    %17 = pd_op.subtract(%16, %10) : tensor<4x1xf32>
    %18 = pd_op.multiply(%17, %17) : tensor<4x1xf32>
    %19 = pd_op.mean(%18) : tensor<f32>
    %20 = pd_op.full_like(%19, value = 1.0) {op_role = 1 : i32} : tensor<f32>
    %21 = pd_op.mean_grad(%18, %20) {op_role = 1 : i32} : tensor<4x1xf32>
    %22, %23 = pd_op.multiply_grad(%17, %17, %21) {op_role = 1 : i32} : tensor<4x1xf32>, tensor<4x1xf32>
    %24 = pd_op.add_n([%22, %23]) {op_role = 1 : i32} : tensor<4x1xf32>
    %25, %26 = pd_op.subtract_grad(%16, %10, %24) {op_role = 1 : i32} : tensor<4x1xf32>, none
    %27, %28 = pd_op.matmul_grad(%15, %9, %25) {op_role = 1 : i32} : tensor<4x6xf32>, tensor<6x1xf32>
    %29 = pd_op.relu_grad(%15, %27) {op_role = 1 : i32} : tensor<4x6xf32>
    %30, %31 = pd_op.add_grad(%13, %8, %29) {op_role = 1 : i32} : tensor<4x6xf32>, tensor<6xf32>
    %32, %33 = pd_op.matmul_grad(%12, %7, %30) {op_role = 1 : i32} : tensor<4x4xf32>, tensor<4x6xf32>
    %34 = pd_op.sum_grad(%11, %32, axis = [1]) {op_role = 1 : i32} : tensor<4x2x4xf32>
    %35 = pd_op.embedding_grad(%5, %6, %34) {op_role = 1 : i32} : tensor<8x4xf32>
    %36, %37, %38 = pd_op.momentum(%6, %35, %1, %0, mu = 0.9) {op_role = 2 : i32} : tensor<8x4xf32>, tensor<8x4xf32>, none
    pd_op.write_back(%36, name = "table") {op_role = 2 : i32}
    pd_op.write_back(%37, name = "table_velocity_0") {op_role = 2 : i32}
    %39, %40, %41 = pd_op.momentum(%7, %33, %2, %0, mu = 0.9) {op_role = 2 : i32} : tensor<4x6xf32>, tensor<4x6xf32>, none
    pd_op.write_back(%39, name = "up.weight") {op_role = 2 : i32}
    pd_op.write_back(%40, name = "up.weight_velocity_0") {op_role = 2 : i32}
    %42, %43, %44 = pd_op.momentum(%8, %31, %3, %0, mu = 0.9) {op_role = 2 : i32} : tensor<6xf32>, tensor<6xf32>, none
    pd_op.write_back(%42, name = "up.bias") {op_role = 2 : i32}
    pd_op.write_back(%43, name = "up.bias_velocity_0") {op_role = 2 : i32}
    %45, %46, %47 = pd_op.momentum(%9, %28, %4, %0, mu = 0.9) {op_role = 2 : i32} : tensor<6x1xf32>, tensor<6x1xf32>, none
    pd_op.write_back(%45, name = "head.weight") {op_role = 2 : i32}
    pd_op.write_back(%46, name = "head.weight_velocity_0") {op_role = 2 : i32}
    pd_op.fetch(%19, name = "loss")
    func.return
  }
}

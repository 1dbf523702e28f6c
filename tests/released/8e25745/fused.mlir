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
    %13, %14 = pd_op.fused_gemm_epilogue(%12, %7, %8, activation = "relu") : tensor<4x6xf32>, tensor<4x6xf32>
    %15 = pd_op.matmul(%13, %9) : tensor<4x1xf32>
    %16 = pd_op.subtract(%15, %10) : tensor<4x1xf32>
    %17 = pd_op.multiply(%16, %16) : tensor<4x1xf32>
    %18 = pd_op.mean(%17) : tensor<f32>
    %19 = pd_op.full_like(%18, value = 1.0) {op_role = 1 : i32} : tensor<f32>
    %20 = pd_op.mean_grad(%17, %19) {op_role = 1 : i32} : tensor<4x1xf32>
    %21, %22 = pd_op.multiply_grad(%16, %16, %20) {op_role = 1 : i32} : tensor<4x1xf32>, tensor<4x1xf32>
    %23 = pd_op.add_n([%21, %22]) {op_role = 1 : i32} : tensor<4x1xf32>
    %24, %25 = pd_op.subtract_grad(%15, %10, %23) {op_role = 1 : i32} : tensor<4x1xf32>, none
    %26, %27 = pd_op.matmul_grad(%13, %9, %24) {op_role = 1 : i32} : tensor<4x6xf32>, tensor<6x1xf32>
    %28 = pd_op.relu_grad(%14, %26) {op_role = 1 : i32} : tensor<4x6xf32>
    %29, %30, %31 = pd_op.fused_gemm_epilogue_grad(%12, %7, none, %28) {op_role = 1 : i32} : tensor<4x4xf32>, tensor<4x6xf32>, tensor<6xf32>
    %32 = pd_op.sum_grad(%11, %29, axis = [1]) {op_role = 1 : i32} : tensor<4x2x4xf32>
    %33 = pd_op.embedding_grad(%5, %6, %32) {op_role = 1 : i32} : tensor<8x4xf32>
    %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45 = pd_op.merged_momentum([%6, %7, %8, %9], [%33, %30, %31, %27], [%1, %2, %3, %4], [%0, %0, %0, %0], mu = 0.9, regularization_method = ["", "", "", ""], regularization_coeff = [0.0, 0.0, 0.0, 0.0]) {op_role = 2 : i32} : [tensor<8x4xf32>, tensor<4x6xf32>, tensor<6xf32>, tensor<6x1xf32>], [tensor<8x4xf32>, tensor<4x6xf32>, tensor<6xf32>, tensor<6x1xf32>], [none, none, none, none]
    pd_op.write_back(%34, name = "table") {op_role = 2 : i32}
    pd_op.write_back(%38, name = "table_velocity_0") {op_role = 2 : i32}
    pd_op.write_back(%35, name = "up.weight") {op_role = 2 : i32}
    pd_op.write_back(%39, name = "up.weight_velocity_0") {op_role = 2 : i32}
    pd_op.write_back(%36, name = "up.bias") {op_role = 2 : i32}
    pd_op.write_back(%40, name = "up.bias_velocity_0") {op_role = 2 : i32}
    pd_op.write_back(%37, name = "head.weight") {op_role = 2 : i32}
    pd_op.write_back(%41, name = "head.weight_velocity_0") {op_role = 2 : i32}
    pd_op.fetch(%18, name = "loss")
    func.return
  }
}

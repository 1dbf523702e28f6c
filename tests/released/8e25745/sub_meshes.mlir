builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<pp = 2>, local} {
    %0 = pd_op.data(name = "learning_rate_0", shape = [], dtype = float32, persistable = true, initial = [0.1 : f64]) {op_role = 2 : i32, stop_gradient = [true]} : tensor<f32>
    %1 = pd_op.data(name = "table_velocity_0", shape = [8, 4], dtype = float32, persistable = true, initial = [0.0]) {op_role = 2 : i32, stop_gradient = [true], on = #dist.on<pp = 0>} : tensor<8x4xf32>
    %2 = pd_op.data(name = "up.weight_velocity_0", shape = [4, 6], dtype = float32, persistable = true, initial = [0.0]) {op_role = 2 : i32, stop_gradient = [true], on = #dist.on<pp = 0>} : tensor<4x6xf32>
    %3 = pd_op.data(name = "up.bias_velocity_0", shape = [6], dtype = float32, persistable = true, initial = [0.0]) {op_role = 2 : i32, stop_gradient = [true], on = #dist.on<pp = 0>} : tensor<6xf32>
    %4 = pd_op.data(name = "head.weight_velocity_0", shape = [6, 1], dtype = float32, persistable = true, initial = [0.0]) {op_role = 2 : i32, stop_gradient = [true], on = #dist.on<pp = 1>} : tensor<6x1xf32>
    %5 = pd_op.data(name = "ids", shape = [4, 2], dtype = int64) {stop_gradient = [true], on = #dist.on<pp = 0>} : tensor<4x2xi64>
    %6 = pd_op.parameter(name = "table", shape = [8, 4], dtype = float32) {on = #dist.on<pp = 0>} : tensor<8x4xf32>
    %7 = pd_op.parameter(name = "up.weight", shape = [4, 6], dtype = float32) {on = #dist.on<pp = 0>} : tensor<4x6xf32>
    %8 = pd_op.parameter(name = "up.bias", shape = [6], dtype = float32) {on = #dist.on<pp = 0>} : tensor<6xf32>
    %9 = pd_op.parameter(name = "head.weight", shape = [6, 1], dtype = float32) {on = #dist.on<pp = 1>} : tensor<6x1xf32>
    %10 = pd_op.data(name = "label", shape = [4, 1], dtype = float32) {stop_gradient = [true], on = #dist.on<pp = 1>} : tensor<4x1xf32>
    %11 = pd_op.embedding(%5, %6) {on = #dist.on<pp = 0>} : tensor<4x2x4xf32>
    %12 = pd_op.sum(%11, axis = [1]) {on = #dist.on<pp = 0>} : tensor<4x4xf32>
    %13 = pd_op.matmul(%12, %7) {on = #dist.on<pp = 0>} : tensor<4x6xf32>
    %14 = pd_op.add(%13, %8) {on = #dist.on<pp = 0>} : tensor<4x6xf32>
    %15 = pd_op.relu(%14) {on = #dist.on<pp = 0>} : tensor<4x6xf32>
    %16 = dist.transfer(%15, over = <pp = 2>, source = 0, target = 1) : tensor<4x6xf32>
    %17 = pd_op.matmul(%16, %9) {on = #dist.on<pp = 1>} : tensor<4x1xf32>
    %18 = pd_op.subtract(%17, %10) {on = #dist.on<pp = 1>} : tensor<4x1xf32>
    %19 = pd_op.multiply(%18, %18) {on = #dist.on<pp = 1>} : tensor<4x1xf32>
    %20 = pd_op.mean(%19) {on = #dist.on<pp = 1>} : tensor<f32>
    %21 = pd_op.full_like(%20, value = 1.0) {op_role = 1 : i32, on = #dist.on<pp = 1>} : tensor<f32>
    %22 = pd_op.mean_grad(%19, %21) {op_role = 1 : i32, on = #dist.on<pp = 1>} : tensor<4x1xf32>
    %23, %24 = pd_op.multiply_grad(%18, %18, %22) {op_role = 1 : i32, on = #dist.on<pp = 1>} : tensor<4x1xf32>, tensor<4x1xf32>
    %25 = pd_op.add_n([%23, %24]) {op_role = 1 : i32, on = #dist.on<pp = 1>} : tensor<4x1xf32>
    %26, %27 = pd_op.subtract_grad(%17, %10, %25) {op_role = 1 : i32, on = #dist.on<pp = 1>} : tensor<4x1xf32>, none
    %28, %29 = pd_op.matmul_grad(%16, %9, %26) {op_role = 1 : i32, on = #dist.on<pp = 1>} : tensor<4x6xf32>, tensor<6x1xf32>
    %30 = pd_op.relu_grad(%16, %28) {op_role = 1 : i32, on = #dist.on<pp = 1>} : tensor<4x6xf32>
    %31 = pd_op.full(shape = [4, 6], value = 0.0) {op_role = 1 : i32, on = #dist.on<pp = 1>} : tensor<4x6xf32>
    %32 = pd_op.full(shape = [6], value = 0.0) {op_role = 1 : i32, on = #dist.on<pp = 1>} : tensor<6xf32>
    %33, %34 = pd_op.add_grad(%31, %32, %30) {op_role = 1 : i32, on = #dist.on<pp = 1>} : tensor<4x6xf32>, tensor<6xf32>
    %35 = dist.transfer(%33, over = <pp = 2>, source = 1, target = 0) {op_role = 1 : i32} : tensor<4x6xf32>
    %36, %37 = pd_op.matmul_grad(%12, %7, %35) {op_role = 1 : i32, on = #dist.on<pp = 0>} : tensor<4x4xf32>, tensor<4x6xf32>
    %38 = pd_op.sum_grad(%11, %36, axis = [1]) {op_role = 1 : i32, on = #dist.on<pp = 0>} : tensor<4x2x4xf32>
    %39 = pd_op.embedding_grad(%5, %6, %38) {op_role = 1 : i32, on = #dist.on<pp = 0>} : tensor<8x4xf32>
    %40, %41, %42 = pd_op.momentum(%6, %39, %1, %0, mu = 0.9) {op_role = 2 : i32, on = #dist.on<pp = 0>} : tensor<8x4xf32>, tensor<8x4xf32>, none
    pd_op.write_back(%40, name = "table") {op_role = 2 : i32, on = #dist.on<pp = 0>}
    pd_op.write_back(%41, name = "table_velocity_0") {op_role = 2 : i32, on = #dist.on<pp = 0>}
    %43, %44, %45 = pd_op.momentum(%7, %37, %2, %0, mu = 0.9) {op_role = 2 : i32, on = #dist.on<pp = 0>} : tensor<4x6xf32>, tensor<4x6xf32>, none
    pd_op.write_back(%43, name = "up.weight") {op_role = 2 : i32, on = #dist.on<pp = 0>}
    pd_op.write_back(%44, name = "up.weight_velocity_0") {op_role = 2 : i32, on = #dist.on<pp = 0>}
    %46 = dist.transfer(%34, over = <pp = 2>, source = 1, target = 0) {op_role = 2 : i32} : tensor<6xf32>
    %47, %48, %49 = pd_op.momentum(%8, %46, %3, %0, mu = 0.9) {op_role = 2 : i32, on = #dist.on<pp = 0>} : tensor<6xf32>, tensor<6xf32>, none
    pd_op.write_back(%47, name = "up.bias") {op_role = 2 : i32, on = #dist.on<pp = 0>}
    pd_op.write_back(%48, name = "up.bias_velocity_0") {op_role = 2 : i32, on = #dist.on<pp = 0>}
    %50, %51, %52 = pd_op.momentum(%9, %29, %4, %0, mu = 0.9) {op_role = 2 : i32, on = #dist.on<pp = 1>} : tensor<6x1xf32>, tensor<6x1xf32>, none
    pd_op.write_back(%50, name = "head.weight") {op_role = 2 : i32, on = #dist.on<pp = 1>}
    pd_op.write_back(%51, name = "head.weight_velocity_0") {op_role = 2 : i32, on = #dist.on<pp = 1>}
    pd_op.fetch(%20, name = "loss") {on = #dist.on<pp = 1>}
    func.return
  }
}

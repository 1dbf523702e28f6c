builtin.module {
  func.func @main() attributes {mesh = #dist.mesh<pp = 2>, pipeline = {axis = "pp", chunks = 1 : i64}, local, micro_batches = 2 : i64, schedule = ["F0 F1 B0 B1", "F0 B0 F1 B1"]} {
    %0 = pd_op.data(name = "learning_rate_0", shape = [], dtype = float32, persistable = true, initial = [0.1 : f64]) {op_role = 2 : i32, stop_gradient = [true], stages = array<i64: 0, 1>} : tensor<f32>
    %1 = pd_op.data(name = "table_velocity_0", shape = [8, 4], dtype = float32, persistable = true, initial = [0.0]) {op_role = 2 : i32, stop_gradient = [true], stages = array<i64: 0>} : tensor<8x4xf32>
    %2 = pd_op.data(name = "up.weight_velocity_0", shape = [4, 6], dtype = float32, persistable = true, initial = [0.0]) {op_role = 2 : i32, stop_gradient = [true], stages = array<i64: 1>} : tensor<4x6xf32>
    %3 = pd_op.data(name = "up.bias_velocity_0", shape = [6], dtype = float32, persistable = true, initial = [0.0]) {op_role = 2 : i32, stop_gradient = [true], stages = array<i64: 1>} : tensor<6xf32>
    %4 = pd_op.data(name = "head.weight_velocity_0", shape = [6, 1], dtype = float32, persistable = true, initial = [0.0]) {op_role = 2 : i32, stop_gradient = [true], stages = array<i64: 1>} : tensor<6x1xf32>
    %5 = pd_op.data(name = "ids", shape = [4, 2], dtype = int64) {stop_gradient = [true]} : tensor<4x2xi64>
    %6 = pd_op.parameter(name = "table", shape = [8, 4], dtype = float32) {stages = array<i64: 0>} : tensor<8x4xf32>
    %7 = pd_op.parameter(name = "up.weight", shape = [4, 6], dtype = float32) {stages = array<i64: 1>} : tensor<4x6xf32>
    %8 = pd_op.parameter(name = "up.bias", shape = [6], dtype = float32) {stages = array<i64: 1>} : tensor<6xf32>
    %9 = pd_op.parameter(name = "head.weight", shape = [6, 1], dtype = float32) {stages = array<i64: 1>} : tensor<6x1xf32>
    %10 = pd_op.data(name = "label", shape = [4, 1], dtype = float32) {stop_gradient = [true]} : tensor<4x1xf32>
    %11 = dist.job F(stage = 0, chunk = 0) {
      %12 = dist.slice(%5, over = <micro = 2>, dim = 0) : tensor<2x2xi64>
      %13 = pd_op.embedding(%12, %6) : tensor<2x2x4xf32>
      %14 = pd_op.sum(%13, axis = [1]) : tensor<2x4xf32>
      pd_op.yield(%14)
    } : tensor<2x4xf32>
    %15, %16, %17 = dist.job F(stage = 1, chunk = 0) {
      %18 = pd_op.matmul(%11, %7) : tensor<2x6xf32>
      %19 = pd_op.add(%18, %8) : tensor<2x6xf32>
      %20 = pd_op.relu(%19) : tensor<2x6xf32>
      %21 = pd_op.matmul(%20, %9) : tensor<2x1xf32>
      %22 = dist.slice(%10, over = <micro = 2>, dim = 0) : tensor<2x1xf32>
      %23 = pd_op.subtract(%21, %22) : tensor<2x1xf32>
      %24 = pd_op.multiply(%23, %23) : tensor<2x1xf32>
      %25 = pd_op.sum(%24) : tensor<f32>
      %26 = pd_op.full(shape = [], value = 4.0) : tensor<f32>
      %27 = pd_op.divide(%25, %26) : tensor<f32>
      pd_op.yield(%20, %23, %27)
    } : tensor<2x6xf32>, tensor<2x1xf32>, tensor<f32>
    %28 = dist.all_reduce(%17, over = <micro = 2>) : tensor<f32>
    %29, %30, %31, %32 = dist.job B(stage = 1, chunk = 0) {
      %33 = pd_op.full(shape = [], value = 0.0) {op_role = 1 : i32} : tensor<f32>
      %34 = pd_op.full_like(%33, value = 1.0) {op_role = 1 : i32} : tensor<f32>
      %35 = pd_op.full(shape = [], value = 4.0) {op_role = 1 : i32} : tensor<f32>
      %36 = pd_op.divide(%34, %35) {op_role = 1 : i32} : tensor<f32>
      %37 = pd_op.full(shape = [2, 1], value = 0.0) {op_role = 1 : i32} : tensor<2x1xf32>
      %38 = pd_op.sum_grad(%37, %36) {op_role = 1 : i32} : tensor<2x1xf32>
      %39, %40 = pd_op.multiply_grad(%16, %16, %38) {op_role = 1 : i32} : tensor<2x1xf32>, tensor<2x1xf32>
      %41 = pd_op.add_n([%39, %40]) {op_role = 1 : i32} : tensor<2x1xf32>
      %42 = pd_op.full(shape = [2, 1], value = 0.0) {op_role = 1 : i32} : tensor<2x1xf32>
      %43 = pd_op.full(shape = [2, 1], value = 0.0) {op_role = 1 : i32} : tensor<2x1xf32>
      %44, %45 = pd_op.subtract_grad(%42, %43, %41) {op_role = 1 : i32} : tensor<2x1xf32>, none
      %46, %47 = pd_op.matmul_grad(%15, %9, %44) {op_role = 1 : i32} : tensor<2x6xf32>, tensor<6x1xf32>
      %48 = pd_op.relu_grad(%15, %46) {op_role = 1 : i32} : tensor<2x6xf32>
      %49 = pd_op.full(shape = [2, 6], value = 0.0) {op_role = 1 : i32} : tensor<2x6xf32>
      %50, %51 = pd_op.add_grad(%49, %8, %48) {op_role = 1 : i32} : tensor<2x6xf32>, tensor<6xf32>
      %52, %53 = pd_op.matmul_grad(%11, %7, %50) {op_role = 1 : i32} : tensor<2x4xf32>, tensor<4x6xf32>
      pd_op.yield(%47, %51, %52, %53)
    } : tensor<6x1xf32>, tensor<6xf32>, tensor<2x4xf32>, tensor<4x6xf32>
    %54 = dist.all_reduce(%29, over = <micro = 2>) {op_role = 1 : i32} : tensor<6x1xf32>
    %55 = dist.all_reduce(%30, over = <micro = 2>) {op_role = 1 : i32} : tensor<6xf32>
    %56 = dist.all_reduce(%32, over = <micro = 2>) {op_role = 1 : i32} : tensor<4x6xf32>
    %57 = dist.job B(stage = 0, chunk = 0) {
      %58 = pd_op.full(shape = [2, 2, 4], value = 0.0) {op_role = 1 : i32} : tensor<2x2x4xf32>
      %59 = pd_op.sum_grad(%58, %31, axis = [1]) {op_role = 1 : i32} : tensor<2x2x4xf32>
      %60 = dist.slice(%5, over = <micro = 2>, dim = 0) : tensor<2x2xi64>
      %61 = pd_op.embedding_grad(%60, %6, %59) {op_role = 1 : i32} : tensor<8x4xf32>
      pd_op.yield(%61)
    } : tensor<8x4xf32>
    %62 = dist.all_reduce(%57, over = <micro = 2>) {op_role = 1 : i32} : tensor<8x4xf32>
    %63, %64 = dist.job O(stage = 0, chunk = 0) {
      %65, %66, %67 = pd_op.momentum(%6, %62, %1, %0, mu = 0.9) {op_role = 2 : i32} : tensor<8x4xf32>, tensor<8x4xf32>, none
      pd_op.yield(%65, %66)
    } : tensor<8x4xf32>, tensor<8x4xf32>
    %68, %69, %70, %71, %72, %73 = dist.job O(stage = 1, chunk = 0) {
      %74, %75, %76 = pd_op.momentum(%7, %56, %2, %0, mu = 0.9) {op_role = 2 : i32} : tensor<4x6xf32>, tensor<4x6xf32>, none
      %77, %78, %79 = pd_op.momentum(%8, %55, %3, %0, mu = 0.9) {op_role = 2 : i32} : tensor<6xf32>, tensor<6xf32>, none
      %80, %81, %82 = pd_op.momentum(%9, %54, %4, %0, mu = 0.9) {op_role = 2 : i32} : tensor<6x1xf32>, tensor<6x1xf32>, none
      pd_op.yield(%74, %75, %77, %78, %80, %81)
    } : tensor<4x6xf32>, tensor<4x6xf32>, tensor<6xf32>, tensor<6xf32>, tensor<6x1xf32>, tensor<6x1xf32>
    pd_op.write_back(%63, name = "table") {op_role = 2 : i32, stages = array<i64: 0>}
    pd_op.write_back(%64, name = "table_velocity_0") {op_role = 2 : i32, stages = array<i64: 0>}
    pd_op.write_back(%68, name = "up.weight") {op_role = 2 : i32, stages = array<i64: 1>}
    pd_op.write_back(%69, name = "up.weight_velocity_0") {op_role = 2 : i32, stages = array<i64: 1>}
    pd_op.write_back(%70, name = "up.bias") {op_role = 2 : i32, stages = array<i64: 1>}
    pd_op.write_back(%71, name = "up.bias_velocity_0") {op_role = 2 : i32, stages = array<i64: 1>}
    pd_op.write_back(%72, name = "head.weight") {op_role = 2 : i32, stages = array<i64: 1>}
    pd_op.write_back(%73, name = "head.weight_velocity_0") {op_role = 2 : i32, stages = array<i64: 1>}
    pd_op.fetch(%28, name = "loss") {stages = array<i64: 1>}
    func.return
  }
}

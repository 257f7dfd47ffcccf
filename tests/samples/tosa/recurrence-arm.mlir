"builtin.module"() ({
  "tosa.variable"() <{initial_value = dense<2.500000e-01> : tensor<1x1x4xf32>, sym_name = "memory", type = f32, var_shape = dense<[1, 1, 4]> : tensor<3xindex>}> : () -> ()
  "func.func"() <{arg_attrs = [{tosa.tensor_name = "TosaInput_0"}, {tosa.tensor_name = "TosaInput_1"}], function_type = (tensor<1x1x4xf32>, tensor<i1>) -> tensor<1x1x4xf32>, res_attrs = [{tosa.tensor_name = "TosaOutput_0"}], sym_name = "main"}> ({
  ^bb0(%arg0: tensor<1x1x4xf32>, %arg1: tensor<i1>):
    %0 = "tosa.const"() <{values = dense<0> : tensor<i32>}> : () -> tensor<i32>
    %1 = "tosa.variable_read"() <{name = "memory"}> : () -> tensor<1x1x4xf32>
    %2:3 = "tosa.while_loop"(%0, %1, %arg0) ({
    ^bb0(%arg7: tensor<i32>, %arg8: tensor<1x1x4xf32>, %arg9: tensor<1x1x4xf32>):
      %13 = "tosa.const"() <{values = dense<3> : tensor<i32>}> : () -> tensor<i32>
      %14 = "tosa.greater"(%13, %arg7) : (tensor<i32>, tensor<i32>) -> tensor<i1>
      "tosa.yield"(%14) : (tensor<i1>) -> ()
    }, {
    ^bb0(%arg4: tensor<i32>, %arg5: tensor<1x1x4xf32>, %arg6: tensor<1x1x4xf32>):
      %6 = "tosa.const"() <{values = dense<0.000000e+00> : tensor<1xf32>}> : () -> tensor<1xf32>
      %7 = "tosa.const"() <{values = dense<[[[6.250000e-01, 2.500000e-01, 0.000000e+00, -5.000000e-01], [-5.000000e-01, -1.000000e+00, -8.750000e-01, -1.000000e+00], [-7.500000e-01, 6.250000e-01, 2.500000e-01, 7.500000e-01], [0.000000e+00, 1.250000e-01, 8.750000e-01, 3.750000e-01]]]> : tensor<1x4x4xf32>}> : () -> tensor<1x4x4xf32>
      %8 = "tosa.matmul"(%arg5, %7, %6, %6) : (tensor<1x1x4xf32>, tensor<1x4x4xf32>, tensor<1xf32>, tensor<1xf32>) -> tensor<1x1x4xf32>
      %9 = "tosa.add"(%8, %arg6) : (tensor<1x1x4xf32>, tensor<1x1x4xf32>) -> tensor<1x1x4xf32>
      %10 = "tosa.const"() <{values = dense<1> : tensor<i32>}> : () -> tensor<i32>
      %11 = "tosa.add"(%arg4, %10) : (tensor<i32>, tensor<i32>) -> tensor<i32>
      %12 = "tosa.tanh"(%9) : (tensor<1x1x4xf32>) -> tensor<1x1x4xf32>
      "tosa.yield"(%11, %12, %arg6) : (tensor<i32>, tensor<1x1x4xf32>, tensor<1x1x4xf32>) -> ()
    }) : (tensor<i32>, tensor<1x1x4xf32>, tensor<1x1x4xf32>) -> (tensor<i32>, tensor<1x1x4xf32>, tensor<1x1x4xf32>)
    "tosa.variable_write"(%2#1) <{name = "memory"}> : (tensor<1x1x4xf32>) -> ()
    %3 = "tosa.cond_if"(%arg1, %2#1) ({
    ^bb0(%arg3: tensor<1x1x4xf32>):
      %5 = "tosa.exp"(%arg3) : (tensor<1x1x4xf32>) -> tensor<1x1x4xf32>
      "tosa.yield"(%5) : (tensor<1x1x4xf32>) -> ()
    }, {
    ^bb0(%arg2: tensor<1x1x4xf32>):
      %4 = "tosa.abs"(%arg2) : (tensor<1x1x4xf32>) -> tensor<1x1x4xf32>
      "tosa.yield"(%4) : (tensor<1x1x4xf32>) -> ()
    }) : (tensor<i1>, tensor<1x1x4xf32>) -> tensor<1x1x4xf32>
    "func.return"(%3) : (tensor<1x1x4xf32>) -> ()
  }) : () -> ()
}) {tosa.description = "TOSA FBS Converted", tosa.fbs_version = "1.1.0d"} : () -> ()

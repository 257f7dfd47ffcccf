"builtin.module"() ({
  "func.func"() <{sym_name = "main", function_type = (tensor<1x4x8x8xf32>) -> tensor<4x16xf32>}> ({
  ^bb0(%image: tensor<1x4x8x8xf32>):
    %filters = "npusim.constant"() {weights = "filters"} : () -> tensor<8x4x3x3xf32>
    %bias = "npusim.constant"() {value = [-0.19207872450351715, 0.21969051659107208, -0.3511592447757721, -0.43028444051742554, 0.19195562601089478, 0.22631067037582397, -0.28768011927604675, 0.1687193065881729]} : () -> tensor<8x1x1xf32>
    %relu = "npusim.fused"(%image, %filters, %bias) {body = @conv_add_relu} : (tensor<1x4x8x8xf32>, tensor<8x4x3x3xf32>, tensor<8x1x1xf32>) -> tensor<1x8x8x8xf32> loc("conv"(fused["conv", "add", "relu"]))
    %pool = "npusim.pool"(%relu) {kind = "max", window = [2, 2], strides = [2, 2], pads = [0, 0, 0, 0], dilations = [1, 1]} : (tensor<1x8x8x8xf32>) -> tensor<1x8x4x4xf32> loc("pool")
    %reshape = "npusim.reshape"(%pool) {shape = [4, 32]} : (tensor<1x8x4x4xf32>) -> tensor<4x32xf32> loc("reshape")
    %layer_norm = "npusim.layer_norm"(%reshape) {axes = [1]} : (tensor<4x32xf32>) -> tensor<4x32xf32> loc("layer_norm")
    %matmul.quantize = "npusim.quantize"(%layer_norm) {format = {codes = i8, group = 32, scale = f32}} : (tensor<4x32xf32>) -> tensor<4x32xi8, {group = 32, scale = f32}> loc("matmul.quantize"(fused["matmul"]))
    %up = "npusim.constant"() {weights = "up"} : () -> tensor<32x32xi4, {group = 32, scale = f16}>
    %gelu = "npusim.fused"(%matmul.quantize, %up) {body = @matmul_gelu} : (tensor<4x32xi8, {group = 32, scale = f32}>, tensor<32x32xi4, {group = 32, scale = f16}>) -> tensor<4x32xf32> loc("matmul"(fused["matmul", "gelu"]))
    %reshape.1 = "npusim.reshape"(%gelu) {shape = [1, 2, 4, 16]} : (tensor<4x32xf32>) -> tensor<1x2x4x16xf32> loc("reshape.1")
    %attention = "npusim.attention"(%reshape.1, %reshape.1, %reshape.1) {scale = 0.25, causal = true, key_block = 128} : (tensor<1x2x4x16xf32>, tensor<1x2x4x16xf32>, tensor<1x2x4x16xf32>) -> tensor<1x2x4x16xf32> loc("attention")
    %reshape.2 = "npusim.reshape"(%attention) {shape = [4, 32]} : (tensor<1x2x4x16xf32>) -> tensor<4x32xf32> loc("reshape.2")
    %matmul.1.quantize = "npusim.quantize"(%reshape.2) {format = {codes = i8, group = 32, scale = f32}} : (tensor<4x32xf32>) -> tensor<4x32xi8, {group = 32, scale = f32}> loc("matmul.1.quantize"(fused["matmul.1"]))
    %down = "npusim.constant"() {weights = "down"} : () -> tensor<16x32xi4, {group = 32, scale = f16}>
    %matmul.1 = "npusim.matmul"(%matmul.1.quantize, %down) {transpose_b = true, to = f32} : (tensor<4x32xi8, {group = 32, scale = f32}>, tensor<16x32xi4, {group = 32, scale = f16}>) -> tensor<4x16xf32> loc("matmul.1")
    %softmax = "npusim.softmax"(%matmul.1) {axis = 1} : (tensor<4x16xf32>) -> tensor<4x16xf32> loc("softmax")
    "func.return"(%softmax) : (tensor<4x16xf32>) -> ()
  }) {inputs = ["image"], outputs = ["y"]} : () -> ()
  "func.func"() <{sym_name = "conv_add_relu", function_type = (tensor<1x4x8x8xf32>, tensor<8x4x3x3xf32>, tensor<8x1x1xf32>) -> tensor<1x8x8x8xf32>}> ({
  ^bb0(%in0: tensor<1x4x8x8xf32>, %in1: tensor<8x4x3x3xf32>, %in2: tensor<8x1x1xf32>):
    %conv = "npusim.conv"(%in0, %in1) {strides = [1, 1], pads = [1, 1, 1, 1], dilations = [1, 1]} : (tensor<1x4x8x8xf32>, tensor<8x4x3x3xf32>) -> tensor<1x8x8x8xf32> loc("conv")
    %add = "npusim.add"(%conv, %in2) : (tensor<1x8x8x8xf32>, tensor<8x1x1xf32>) -> tensor<1x8x8x8xf32> loc("add")
    %relu = "npusim.relu"(%add) : (tensor<1x8x8x8xf32>) -> tensor<1x8x8x8xf32> loc("relu")
    "func.return"(%relu) : (tensor<1x8x8x8xf32>) -> ()
  }) {inputs = ["in0", "in1", "in2"], outputs = ["out0"]} : () -> ()
  "func.func"() <{sym_name = "matmul_gelu", function_type = (tensor<4x32xi8, {group = 32, scale = f32}>, tensor<32x32xi4, {group = 32, scale = f16}>) -> tensor<4x32xf32>}> ({
  ^bb0(%in0: tensor<4x32xi8, {group = 32, scale = f32}>, %in1: tensor<32x32xi4, {group = 32, scale = f16}>):
    %matmul = "npusim.matmul"(%in0, %in1) {transpose_b = true, to = f32} : (tensor<4x32xi8, {group = 32, scale = f32}>, tensor<32x32xi4, {group = 32, scale = f16}>) -> tensor<4x32xf32> loc("matmul")
    %gelu = "npusim.gelu"(%matmul) : (tensor<4x32xf32>) -> tensor<4x32xf32> loc("gelu")
    "func.return"(%gelu) : (tensor<4x32xf32>) -> ()
  }) {inputs = ["in0", "in1"], outputs = ["out0"]} : () -> ()
}) {npusim.version = 1} : () -> ()

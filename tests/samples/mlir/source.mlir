// Written as a compiler might. The other files here are what `mlir-opt` makes of it, each with the options
// --allow-unregistered-dialect --mlir-print-op-generic --mlir-print-debuginfo, from standard input:
//   llvm21.mlir      LLVM 21, with nothing more
//   llvm21-hex.mlir  LLVM 21, with --mlir-print-elementsattrs-with-hex-if-larger=0
//   llvm24-hex.mlir  the tosa-opt of tosa-tools, with --mlir-print-elementsattrs-with-hex-if-larger=0
#map = affine_map<(d0, d1) -> (d1, d0)>
#set = affine_set<(d0) : (d0 - 1 >= 0, 8 - d0 >= 0)>
#file = loc("model.py":12:4)
!matrix = tensor<2x3xf32>
module @"my model" attributes {npusim.version = 1 : i32, acme.target = #acme.chip<"x>1", cores = [2, {a = <3>}]>} {
  func.func private @"the body"(%a: !matrix) -> !matrix {
    %0 = "npusim.leaky_relu"(%a) <{slope = 0.25 : f32}> : (!matrix) -> !matrix
    return %0 : !matrix
  }
  func.func @main(%x: !matrix {acme.pinned}) -> (!matrix, tensor<2x3xi64>, tensor<3x2xf32>, tensor<2x2xf16>,
      tensor<3xbf16>, tensor<2x5xi1>, tensor<3xi4>, tensor<2xui8>, tensor<2xi8>, tensor<0x3xf32>, tensor<2xi32>)
      attributes {inputs = ["x"], outputs = ["values", "order", "swapped", "halves", "brains", "flags", "nibbles",
      "bytes", "signless", "nothing", "resource"]} {
    %w = "npusim.constant"() {value = dense<[[1.5, -2.0, 0.0], [4.0, 1.0e-3, -6.0]]> : !matrix} : () -> !matrix
    %two = "arith.constant"() <{value = dense<2.0> : !matrix}> : () -> !matrix
    %sum = "npusim.add"(%x, %w) {acme.map = #map, acme.set = #set, acme.flag, acme.type = memref<4x?xf32, strided<[?, 1]>>,
        acme.id = distinct[0]<unit>, acme.callee = @outer::@inner, acme.roots = dense<(1.0, 2.0)> : tensor<1xcomplex<f32>>,
        acme.names = dense<["a]", "b>"]> : tensor<2x!acme.string>, acme.wide = 7 : i128, acme.sizes = array<i32>,
        acme.few = sparse<[[0]], [1]> : tensor<4xi32>, acme.kind = !acme.token<i8 -> i4>, acme.place = loc("here")}
        : (!matrix, !matrix) -> !matrix loc("bias"(#file))
    %product = "npusim.mul"(%sum, %two) : (!matrix, !matrix) -> !matrix loc(fused<"pass">["scale", "shift"])
    %active = "npusim.fused"(%product) {body = @"the body"} : (!matrix) -> !matrix loc(callsite("inner" at callsite("outer" at #file)))
    %sorted:2 = "npusim.sort"(%active) <{axis = 1 : index, descending}> : (!matrix) -> (!matrix, tensor<2x3xi64>) loc("model.py":20:2 to :9)
    %moved = "npusim.transpose"(%sorted#0) <{perm = array<i64: 1, 0>}> : (!matrix) -> tensor<3x2xf32, #acme.tiled<8>> loc(unknown)
    %swapped = "npusim.reshape"(%moved) {shape = dense<[3, 2]> : tensor<2xindex>} : (tensor<3x2xf32, #acme.tiled<8>>) -> tensor<3x2xf32>
    %halves = "npusim.constant"() {value = dense<[[0x7C00, 0xFC00], [0.1, -0.0]]> : tensor<2x2xf16>} : () -> tensor<2x2xf16>
    %brains = "npusim.constant"() {value = dense<[0.9140625, 3.0e38, 0x7FC0]> : tensor<3xbf16>} : () -> tensor<3xbf16>
    %flags = "npusim.constant"() {value = dense<[[true, false, false, true, true], [false, false, false, true, false]]> : tensor<2x5xi1>} : () -> tensor<2x5xi1>
    %nibbles = "npusim.constant"() {value = dense<[-8, 7, -1]> : tensor<3xi4>} : () -> tensor<3xi4>
    %bytes = "npusim.constant"() {value = dense<[255, 1]> : tensor<2xui8>} : () -> tensor<2xui8>
    %signless = "npusim.constant"() {value = dense<[255, -128]> : tensor<2xi8>} : () -> tensor<2xi8>
    %nothing = "npusim.constant"() {value = dense<> : tensor<0x3xf32>} : () -> tensor<0x3xf32>
    %resource = "npusim.constant"() {value = dense_resource<blob> : tensor<2xi32>} : () -> tensor<2xi32>
    return %sorted#0, %sorted#1, %swapped, %halves, %brains, %flags, %nibbles, %bytes, %signless, %nothing, %resource
        : !matrix, tensor<2x3xi64>, tensor<3x2xf32>, tensor<2x2xf16>, tensor<3xbf16>, tensor<2x5xi1>, tensor<3xi4>,
        tensor<2xui8>, tensor<2xi8>, tensor<0x3xf32>, tensor<2xi32>
  }
}
{-# dialect_resources: { builtin: { blob: "0x0400000001000000FEFFFFFF" } } #-}

"""The dataflow of ONNX nodes, for cutting a model at named tensors."""

from functools import partial

from npusim.frontends import dataflow
from npusim.frontends.onnx.order import reads, writes

Dataflow = partial(dataflow.Dataflow, reads=reads, writes=writes)

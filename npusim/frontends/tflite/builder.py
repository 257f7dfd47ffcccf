"""The builder that converters add their ops to."""

from collections.abc import Callable, Sequence

from npusim.frontends.channels_last import ChannelsLastBuilder
from npusim.frontends.tflite.tensors import Declared, Tensor
from npusim.frontends.variables import Variables
from npusim.ir import require


class OperatorBuilder(ChannelsLastBuilder):
    """Also knows what the file declares of the results of the operator at hand, and the model's variables."""

    def __init__(self, call: Callable[[int, Sequence[Tensor]], list[Tensor]], states: bool) -> None:
        super().__init__()
        self.call = call  # adds the ops of a subgraph
        self.variables = Variables(self, states)
        self.outs: Sequence[Declared] = ()
        self.intermediates: Sequence[Declared] = ()

    @property
    def out(self) -> Declared:
        require(self.outs, "it has no output")
        return self.outs[0]

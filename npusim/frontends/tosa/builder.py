"""The builder that converters add their ops to."""

from collections.abc import Callable, Sequence

from npusim.frontends.channels_last import ChannelsLastBuilder
from npusim.frontends.tosa.model import Tensor
from npusim.frontends.variables import Variables
from npusim.ir import DType, TensorType, Value, require


class OperatorBuilder(ChannelsLastBuilder):
    """Also knows what the file declares of the results of the operator at hand, and the graph's variables."""

    def __init__(self, call: Callable[[str, Sequence[Value]], list[Value]], states: bool) -> None:
        super().__init__()
        self.call = call  # adds the ops of a block
        self.variables = Variables(self, states)
        self.outs: Sequence[Tensor] = ()
        self._stored: dict[Tensor, Value] = {}

    @property
    def out(self) -> Tensor:
        require(self.outs, "it has no output")
        return self.outs[0]

    def gives(self, *dtypes: DType) -> DType:
        """The declared dtype of the result, which must be one of these."""
        require(self.out.dtype in dtypes, f"its output must be {' or '.join(dtypes)}, not {self.out.dtype}")
        return self.out.dtype

    def stored(self, x: Tensor) -> Value:
        """A tensor's data. The trips of a loop share it."""
        if x not in self._stored:
            require(x.data, "it has no data")
            require(x.shape is not None and min(x.shape, default=0) >= 0, "its data has no shape")
            assert x.data and x.shape is not None
            self._stored[x] = self.constant(x.data(TensorType(x.shape, x.dtype)), x.name)
        return self._stored[x]

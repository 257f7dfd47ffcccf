"""Language models: what a checkpoint says on a target, how fast, and what each weight format costs."""

from npusim.llm.comparison import Comparison, compare
from npusim.llm.model import LLM, Reply, estimate, load
from npusim.llm.workload import Estimate, Workload

__all__ = ["LLM", "Comparison", "Estimate", "Reply", "Workload", "compare", "estimate", "load"]

"""Text generation: a decoding loop over a program. `transformers` defines the models."""

from matmill.llm.answers import Answer
from matmill.llm.model import Model
from matmill.llm.sources import load

__all__ = ["Answer", "Model", "load"]

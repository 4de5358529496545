"""Any other causal model: transformers' own modules, around ferrule's attention and experts."""

from ferrule.models.foreign.model import Foreign

__all__ = ["Foreign"]

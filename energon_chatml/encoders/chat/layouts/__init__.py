"""A `Layout` for each trainer's batches."""

from .base import Layout
from .bridge import BridgeLayout
from .flat import FlatLayout
from .hf import HuggingFaceLayout
from .megatron import MegatronLayout

LAYOUTS: dict[str, Layout] = {
    layout.name: layout for layout in (MegatronLayout(), BridgeLayout(), HuggingFaceLayout(), FlatLayout())
}

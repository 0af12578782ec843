"""A `Layout` for each trainer's batches."""

from .base import Layout
from .bridge import BridgeLayout, BridgeQwen3Layout, BridgeTextLayout
from .flat import FlatLayout
from .hf import HuggingFaceLayout
from .megatron import MegatronLayout
from .pai import PaiLayout

LAYOUTS: dict[str, Layout] = {
    layout.name: layout
    for layout in (
        MegatronLayout(),
        BridgeLayout(),
        BridgeQwen3Layout(),
        BridgeTextLayout(),
        PaiLayout(),
        HuggingFaceLayout(),
        FlatLayout(),
    )
}

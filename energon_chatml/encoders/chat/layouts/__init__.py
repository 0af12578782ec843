"""A `Layout` for each trainer's batches."""

from .base import Layout
from .bridge import BridgeLayout, BridgeTextLayout
from .flat import FlatLayout
from .hf import HuggingFaceLayout
from .megatron import MegatronLayout
from .pai import PaiLayout

LAYOUTS: dict[str, Layout] = {
    layout.name: layout
    for layout in (
        MegatronLayout(),
        BridgeLayout(),
        BridgeTextLayout(),
        PaiLayout(),
        HuggingFaceLayout(),
        FlatLayout(),
    )
}

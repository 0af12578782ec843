"""Megatron-Bridge's real Energon modules, on a machine without a GPU.

Its packages' `__init__` files import Transformer Engine and every model. The modules that we need don't.
"""

import importlib
import importlib.metadata
import sys
import types

_PACKAGES = """bridge bridge.data bridge.data.collators bridge.data.datasets bridge.data.energon
    bridge.data.packing bridge.models bridge.models.qwen_vl bridge.models.qwen_vl.data bridge.training
    bridge.training.utils bridge.utils"""
# These need a newer megatron-core, and the data path imports them without calling them.
_RANK_HELPERS = {
    "utils.common_utils": "get_local_rank_preinit",
    "training.gtp": "_get_dataloader_process_group",
}


def import_bridge(name: str) -> types.ModuleType:
    """`megatron.bridge.NAME`, with empty modules in the place of its parents."""
    distribution = importlib.metadata.distribution("megatron-bridge")
    for package in _PACKAGES.split():
        if f"megatron.{package}" not in sys.modules:
            module = sys.modules[f"megatron.{package}"] = types.ModuleType(f"megatron.{package}")
            module.__path__ = [str(distribution.locate_file(f"megatron/{package.replace('.', '/')}"))]
    for helper, function in _RANK_HELPERS.items():
        module = types.ModuleType(f"megatron.bridge.{helper}")
        setattr(module, function, None)
        sys.modules.setdefault(module.__name__, module)
    return importlib.import_module(f"megatron.bridge.{name}")


def qwen_vl_task_encoder_class() -> type:
    return import_bridge("models.qwen_vl.data.energon").QwenVLTaskEncoder

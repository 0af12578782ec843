"""After this import, Megatron-Bridge's training loop imports without the libraries that it won't need."""

import builtins
import importlib
import importlib.metadata
import sys
import types

_UNUSED = (
    "transformer_engine",
    "modelopt",
    "datasets",
    "omegaconf",
    "hydra",
    "peft",
    "torch.utils.tensorboard",
    "rich",
    "einops",
)
_real_import = builtins.__import__


class _Anything(type):
    """Every name in it is a class, which Bridge can derive from, test instances against, and call in vain."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Anything(name, (), {})

    def __call__(cls, *_, **__):
        return None


def _import(name, globals=None, locals=None, fromlist=(), level=0):
    if name.startswith(_UNUSED) and (globals or {}).get("__name__", "").startswith("megatron.bridge"):
        return _Anything(name, (), {})
    return _real_import(name, globals, locals, fromlist, level)


builtins.__import__ = _import
# These packages' own `__init__` files import every model that Bridge has.
for package in ("bridge", "bridge.models", "bridge.models.qwen_vl"):
    module = sys.modules[f"megatron.{package}"] = types.ModuleType(f"megatron.{package}")
    folder = f"megatron/{package.replace('.', '/')}"
    module.__path__ = [str(importlib.metadata.distribution("megatron-bridge").locate_file(folder))]
importlib.import_module("megatron.bridge.models.conversion")
for file, name in (("gpt_provider", "GPTModelProvider"), ("t5_provider", "T5ModelProvider")):
    provider = getattr(importlib.import_module(f"megatron.bridge.models.{file}"), name)
    setattr(sys.modules["megatron.bridge.models"], name, provider)

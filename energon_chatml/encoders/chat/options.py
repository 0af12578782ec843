"""Checking the encoder's options, and refusing the ways of changing it that would be ignored."""

from collections.abc import Mapping
from typing import Any

from ...errors import UserError
from ..base import require_choice, require_positive
from .families import ModelFamily
from .layouts import LAYOUTS, Layout
from .weights import LENGTH_POWERS

_CHOICES = {
    "task": ("sft", "preference", "unpaired"),
    "on_overflow": ("truncate", "skip", "error"),
    "weigh_by": tuple(LENGTH_POWERS),
    "context": ("inference", "whole_chat"),
    "pixels": ("float32", "uint8"),
    "jpeg_decoding": ("exact", "reduced"),
}
#: What the encoder works out from its options when it is built.
_DERIVED = ("tokenizer", "template", "geometry", "capacity", "width_step")
#: Methods that users may expect to be called, and that never are: Energon's, and one of release 0.1.0.
_DEAD_HOOKS = ("encode_sample", "measure")
_OWN_STEPS = (
    "Pass transforms=[f] to filter or rewrite samples, and augment=g to change their pixels. "
    "docs/own-steps.md has examples."
)


def layout_of(layout: str | Layout) -> Layout:
    if isinstance(layout, Layout):
        return layout
    require_choice("layout", layout, tuple(LAYOUTS))
    return LAYOUTS[layout]


def require_positions(family: ModelFamily, purpose: str) -> None:
    if family.needs_own_positions:
        raise UserError(
            f"This model has M-RoPE positions that only it can compute, so {purpose} would be wrong. "
            'Use layout="hf" or "bridge" without packing.'
        )


def check_options(options: Mapping[str, Any], layout: Layout) -> None:
    for name, choices in _CHOICES.items():
        require_choice(name, options[name], choices)
    seq_length, pad_multiple = options["seq_length"], options["pad_multiple"]
    require_positive(seq_length=seq_length, pad_multiple=pad_multiple)
    if seq_length % pad_multiple:
        raise UserError(
            f"seq_length is {seq_length}, but it must be a multiple of pad_multiple, {pad_multiple}."
        )

    transforms, augment = options["transforms"], options["augment"]
    if not isinstance(transforms, list | tuple) or not all(map(callable, transforms)):
        raise UserError(f"transforms is {transforms!r}, but it must be a list of functions f(example, rng).")
    if augment is not None and not callable(augment):
        raise UserError(f"augment is {augment!r}, but it must be a function g(pixels, rng).")

    task, weigh_by = options["task"], options["weigh_by"]
    if task != "sft" and not layout.carries_answers:
        raise UserError(
            f"task is {task!r}, but the {layout.name} layout has no place for judged answers. "
            'Use layout="hf", "megatron" or "bridge".'
        )
    if weigh_by != "tokens" and task != "sft":
        raise UserError(
            f"weigh_by is {weigh_by!r}, but under task={task!r} each sample counts once. Remove it."
        )
    if weigh_by != "tokens" and not layout.carries_weights:
        raise UserError(
            f"weigh_by is {weigh_by!r}, but the {layout.name} layout has no loss_mask to carry weights. "
            'Use layout="megatron" or "bridge".'
        )


def check_subclass(encoder: object, base: type, options: Mapping[str, object]) -> None:
    """Refuse the methods and attributes of a subclass that the encoder would ignore."""
    subclass = type(encoder)
    for name in (*_DEAD_HOOKS, "transforms", "augment"):
        if getattr(subclass, name, None) is not getattr(base, name, None):
            raise UserError(f"{subclass.__name__} defines {name}, which would never be called. {_OWN_STEPS}")
    for name in options:
        if hasattr(subclass, name) and not hasattr(base, name):
            raise UserError(
                f"{subclass.__name__} has the class attribute {name}, which would be ignored. "
                f"Pass {name}=... to {base.__name__}.__init__."
            )
    for name in vars(encoder).keys() & options.keys():  # the subclass set these before it called `__init__`
        check_assignment(encoder, name, vars(encoder)[name], base, options)


def check_assignment(
    encoder: object, name: str, value: object, base: type, options: Mapping[str, object]
) -> None:
    if name in _DEAD_HOOKS:
        raise UserError(f"{name} would never be called. {_OWN_STEPS}")
    if name in options:
        # A subclass may well keep a copy of what it passed on.
        if type(encoder) is not base and (name == "processor" or value is options[name]):
            return
        raise UserError(
            f"Setting {name} as an attribute of the encoder would have no effect. "
            f"Pass it to {base.__name__}, or use encoder.replace({name}=...)."
        )
    # A subclass may keep attributes of its own, and Energon reads those that its TaskEncoder declares.
    if name in _DERIVED or (type(encoder) is base and not hasattr(encoder, name)):
        raise UserError(
            f"Setting {name} on an encoder would have no effect. Its options are {', '.join(options)}."
        )

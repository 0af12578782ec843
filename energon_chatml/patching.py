"""`patch()`, the one entry point that changes other packages."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Applied:
    #: The names that `megatron.energon` now has.
    flavors: tuple[str, ...]
    #: Whether `IndexedDatasetBuilder` is patched. False when megatron-core isn't installed.
    builder: bool

    def __str__(self) -> str:
        builder = "patched" if self.builder else "not patched, because megatron-core isn't installed"
        return (
            f"Registered {', '.join(self.flavors)} in megatron.energon. IndexedDatasetBuilder is {builder}."
        )


def patch() -> Applied:
    """Register our flavors in `megatron.energon`, and speed up Megatron's `IndexedDatasetBuilder`.

    Energon looks in its own module for a class whose module it can't import, so a dataset.yaml that names
    another project's `ChatMLWebdataset` then loads through ours. Calling this again changes nothing.
    """
    from .flavors import register_flavors
    from .indexed.builder import patch_builder

    return Applied(flavors=register_flavors(), builder=patch_builder())

"""NVIDIA's APEX, which users build themselves."""

from importlib import import_module

from lightning_fastpath.errors import ConfigError

# The extension comes first, so that another package named apex is never imported.
_MODULES = {"group_norm": ("group_norm_cuda", "apex.contrib.group_norm"), "optimizer": ("amp_C",)}
_BUILD_FLAGS = {"group_norm": "APEX_GROUP_NORM=1", "optimizer": "APEX_CPP_EXT=1 APEX_CUDA_EXT=1"}


def require_apex(option: str, device_type: str | None) -> None:
    """Raise unless ``option`` can be "apex", on that kind of device if it is known."""
    import torch  # noqa: F401 (its libraries must be loaded before an extension's)

    try:
        for name in _MODULES[option]:
            import_module(name)
    except (ImportError, OSError) as error:
        raise ConfigError(
            f'`{option}="apex"` needs NVIDIA\'s APEX, which could not be loaded ({error}). Build it from source with '
            f"{_BUILD_FLAGS[option]}, as https://github.com/NVIDIA/apex#installation describes, or use "
            f'`{option}="auto"`. Do not run `pip install apex`: the package of that name on PyPI is something else.'
        ) from None
    if device_type not in (None, "cuda"):
        raise ConfigError(
            f'`{option}="apex"` needs a CUDA device, because APEX runs on no other. Use `{option}="auto"`.'
        )

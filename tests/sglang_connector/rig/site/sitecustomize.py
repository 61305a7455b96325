"""Lets SGLang's official wheel run without its GPU packages. Every process of a test engine imports this first.

It supplies import placeholders and arithmetic only, never the scheduler, the radix tree or the linker's calls.
"""

import importlib.abc
import importlib.machinery
import os
import sys
import types

MISSING = ("triton", "torchvision", "sgl_kernel", "sglang.srt.multimodal.exact_gpu_image_preprocess")


class Constant(int):
    value = property(int)


class Nothing(type):
    """A class that serves as a base, a decorator, a constant or an annotation."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        if name == "get_current_target":
            raise RuntimeError("there is no GPU")
        return Nothing(name, (), {})

    def __call__(cls, *args, **kwargs):
        if cls.__module__ != __name__:  # a real subclass
            return super().__call__(*args, **kwargs)
        if cls.__name__ == "constexpr" and args:
            return Constant(args[0]) if isinstance(args[0], int) else args[0]
        return args[0] if len(args) == 1 and isinstance(args[0], types.FunctionType) else cls

    def __getitem__(cls, item):
        return cls


class Placeholder(types.ModuleType):
    __version__ = "3.5.0"

    def __getattr__(self, name):
        return Nothing.__getattr__(Nothing, name)


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    is_on = False

    def find_spec(self, name, path, target=None):
        if name in ("sglang.srt.utils", "sglang.srt.layers") and not self.is_on:
            look_first()
            self.is_on = True
        if self.is_on and any(name == missing or name.startswith(f"{missing}.") for missing in MISSING):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return Placeholder(spec.name)

    def exec_module(self, module):
        pass


def look_first():
    """These remember that the packages are missing."""
    import torch._dynamo  # noqa: F401
    from torch.utils._triton import has_triton_package
    from transformers import AutoProcessor, PreTrainedModel, utils  # noqa: F401

    has_triton_package(), utils.is_torchvision_available(), utils.is_triton_available()


sys.meta_path.insert(0, Finder())

if "kvoffload.service.server" in sys.orig_argv and "RIG_FAULT_SWITCH" in os.environ:
    os.register_at_fork(
        after_in_child=lambda: importlib.import_module("tests.sglang_connector.faults").follow(
            os.environ["RIG_FAULT_SWITCH"]
        )
    )

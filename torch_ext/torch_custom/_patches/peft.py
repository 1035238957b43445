"""Lets peft read a packed layer's weight, whose norms DoRA needs.

It decodes only the weights of quantization libraries that it knows by name.
"""

import sys
from types import ModuleType
from typing import Any

import wrapt

from torch_custom.quant.layers._modules import QuantizedLinear

_NAME = "dequantize_module_weight"


def install() -> None:
    wrapt.register_post_import_hook(_patch, "peft.utils.integrations")


def _patch(home: ModuleType) -> None:
    if not (theirs := vars(home).get(_NAME)):
        return

    def dequantized(module: Any) -> Any:
        if isinstance(module, QuantizedLinear):
            return module.weight.dequantize(module.weight.dtype)
        return theirs(module)

    # If peft came first, its other modules have already imported the function.
    for name, module in list(sys.modules.items()):
        if name.startswith("peft.") and vars(module).get(_NAME) is theirs:
            vars(module)[_NAME] = dequantized

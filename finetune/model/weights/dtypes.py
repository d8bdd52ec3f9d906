"""The plan's names for dtypes, as torch's."""

import torch

from finetune.plan.precision import Precision

TORCH = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "uint8": torch.uint8}


def parameter_dtype(name: str, precision: Precision) -> torch.dtype:
    """Of an unquantized parameter."""
    kept = "lora_" not in name and any(module in name for module in precision.fp32_modules)
    return torch.float32 if kept else TORCH[precision.compute]

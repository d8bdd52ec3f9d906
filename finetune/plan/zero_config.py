"""DeepSpeed's settings, derived from the plan. Nothing is left to `"auto"`."""

from __future__ import annotations

from typing import Any

from finetune.config.schema import Train
from finetune.plan.memory import ADAPTER_BUCKET, BUCKET, SUB_GROUP
from finetune.plan.schema import Plan


def deepspeed_config(plan: Plan, train: Train) -> dict[str, Any]:
    precision, on_gpu = plan.precision, plan.hardware.kind == "cuda"
    zero: dict[str, Any] = {
        "stage": 3 if plan.sharding.weights else 2,
        "reduce_bucket_size": min(BUCKET if plan.method == "full" else ADAPTER_BUCKET, 2 * plan.trainable_parameters),
        "allgather_bucket_size": BUCKET,
        "contiguous_gradients": True,
        "overlap_comm": False,
    }
    if plan.sharding.weights:
        ahead = plan.facts.block_parameters // (4 if plan.method == "qlora" else 1)  # one block, in stored elements
        zero |= {
            "sub_group_size": SUB_GROUP,
            "stage3_prefetch_bucket_size": min(BUCKET, ahead),
            "stage3_max_live_parameters": 2 * ahead,
            "stage3_max_reuse_distance": 0,
            "stage3_param_persistence_threshold": 0,
        }
    if plan.sharding.offloads:
        zero |= {f"offload_{part}": {"device": "cpu", "pin_memory": on_gpu} for part in ("param", "optimizer")}
    return {
        # The step decides how many passes to accumulate, and scales the loss itself.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": train.max_grad_norm,
        "bf16": {"enabled": precision.compute == "bf16", "check_grad_overflow": True},
        "fp16": {"enabled": precision.compute == "fp16", "loss_scale": 1},
        "data_types": {"grad_accum_dtype": precision.gradients},
        "communication_data_type": precision.gradients,
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }

"""GRPO's loss, summed over the sampled tokens. The loop divides it by those of the whole step."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from trainer.recipes.finetune.preference import AdapterReference, of_the_reference
from trainer.recipes.kit import CausalBatches


@dataclass
class GroupLoss:
    """Each batch is learnt from once, by the model that sampled it. So the ratio is 1, and there is nothing to clip."""

    causal: CausalBatches
    reference: AdapterReference | nn.Module | None
    kl_weight: float

    def __call__(self, model: nn.Module, batch: dict[str, Any]) -> dict[str, Any]:
        before = None if self.reference is None else of_the_reference(self.causal, self.reference, model, batch)
        losses, router_losses = self.causal.with_router_losses(model, batch, "none")
        ratios = (losses.detach() - losses).exp()
        by_token, sums = -batch["advantages"][batch["owners"]] * ratios, dict(batch["figures"])
        if before is not None:
            gaps = before + losses
            divergences = (gaps.exp() - gaps - 1) * ratios  # with the ratio, its gradient is unbiased too
            by_token, sums["kl"] = by_token + self.kl_weight * divergences, divergences.detach().sum()
        if router_losses is not None:
            by_token = by_token + router_losses[batch["owners"]]
        return {"loss": by_token.sum(), **sums}

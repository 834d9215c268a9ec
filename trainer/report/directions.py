"""Whether a metric is better when it is lower or higher, as far as its name tells."""

import re

_LOWER = re.compile(
    r"loss(es)?|err(ors?)?|cost|[nr]*m[as]p?e|rmsle|smape|mase|[ptwce]er|perplexity|ppl|nll|bp[bcd]|kld?|divergence"
    r"|fid|kid|lpips|dist(ance)?|hausdorff|chamfer|brier|ece|crps|epe|[af]de|mpjpe|f[pn]r|regret|residuals?|logloss"
    r"|xent|b?ce|l[12]|mistakes?|wrong|miss(es|ed)?|deviance"
)
_HIGHER = re.compile(
    r"acc(uracy)?|f[12]|fbeta|auc|auroc|auprc|m?ap|precision|recall|sensitivity|specificity|m?iou|jaccard|dice|bleu"
    r"|rouge[l\d]?|meteor|chrf|cider|psnr|snr|sdr|ssim|r2|reward|match(es)?|em|hits?|ndcg|mrr|corr(elation)?|pearsonr?"
    r"|spearmanr?|kappa|mcc|top\d*|correct|right|success|wins?|pass|similarity|tpr"
)
_REVERSING = {"neg", "negative", "free", "drop", "gap", "reduction", "inverse"}


def direction_of(monitor: str) -> str | None:
    """`min` or `max`. Of several words that tell, the last one counts, as in reward_loss."""
    given, _, name = monitor.rpartition(":")
    if given in ("min", "max"):
        return given
    name = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", "_", name.rpartition("/")[2]).lower()
    words = re.findall(r"[a-z]+\d*", name)
    for word in reversed(words) if _REVERSING.isdisjoint(words) else ():
        for spelling in (word, word.rstrip("0123456789")):
            if _LOWER.fullmatch(spelling) or _HIGHER.fullmatch(spelling):
                return "min" if _LOWER.fullmatch(spelling) else "max"
    return "max" if words[-1:] == ["score"] and _REVERSING.isdisjoint(words) else None

"""A score as a person reads it. The status, the report and a release all show these."""

from tierfed.scoring.score import Score

_STYLES = {
    "Accuracy": ("accuracy", ".1%"),
    "Baseline": ("baseline", ".1%"),
    "Balanced": ("balanced_accuracy", ".1%"),
    "F1": ("f1", ".1%"),
    "AUC": ("auc", ".3f"),
    "Perplexity": ("perplexity", ".4g"),
    "RMSE": ("rmse", ".4g"),
    "Threshold": ("threshold", ".4g"),
}
HEADINGS = tuple(_STYLES)
MOST_COLUMNS = 12
"""With more classes than this, a table has no room for the confusion matrix."""


def figures(score: Score) -> dict[str, str]:
    """Return each figure that is known, under its heading."""
    values = {heading: (getattr(score, field), style) for heading, (field, style) in _STYLES.items()}
    return {heading: format(value, style) for heading, (value, style) in values.items() if value is not None}


def class_rows(score: Score, names: tuple[str, ...]) -> list[dict[str, str]]:
    """Return a row for each true class or label: its recall and precision, and the mistakes that were made."""
    if not (score.recall and score.precision) or len(names) != len(score.recall):
        return []
    if score.label_confusion:
        labels = zip(names, score.recall, score.precision, score.label_confusion, strict=True)
        return [
            {
                "Label": name,
                "Samples": f"{missed + caught:,}",
                "Recall": _percent(recall),
                "Precision": _percent(precision),
                "Missed": f"{missed:,}",
                "False alarms": f"{false_alarms:,}",
            }
            for name, recall, precision, ((_, false_alarms), (missed, caught)) in labels
        ]
    rows = []
    for label, (name, answers) in enumerate(zip(names, score.confusion or (), strict=True)):
        row = {
            "Class": name,
            "Samples": f"{sum(answers):,}",
            "Recall": _percent(score.recall[label]),
            "Precision": _percent(score.precision[label]),
        }
        if len(names) <= MOST_COLUMNS:
            row |= {f"As {other}": f"{count:,}" for other, count in zip(names, answers, strict=True)}
        else:
            count, other = max((count, other) for other, count in enumerate(answers) if other != label)
            row["Most often mistaken for"] = f"{names[other]} ({count:,})" if count else "-"
        rows.append(row)
    return rows


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"

"""Printing the table of which methods combine: `python -m tierfed.pairings`."""

from tierfed.job.compatibility import CAPABILITIES, OTHERS, RULES, reason_against


def table() -> str:
    """Return the table in Markdown, with the reasons numbered below it."""
    reasons = [reason for *_, reason in RULES]
    titles = " | ".join(column.title for column in CAPABILITIES)
    lines = [f"| | {titles} |", "|---" * (1 + len(CAPABILITIES)) + "|"]
    for row in (*CAPABILITIES, *OTHERS):
        found = [None if column is row else reason_against(column, row) for column in CAPABILITIES]
        cells = [f"no ({reasons.index(reason) + 1})" if reason else "yes" for reason in found]
        lines.append(f"| {row.title} | {' | '.join(cells)} |")
    notes = [f"{number}. {reason[0].upper()}{reason[1:]}." for number, reason in enumerate(reasons, 1)]
    return "\n".join([*lines, "", *notes])


if __name__ == "__main__":
    print(table())

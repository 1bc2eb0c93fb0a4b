"""Printing the table of which methods combine: `python -m tierfed.pairings`."""

from tierfed.job.compatibility import CAPABILITIES, OTHERS, RULES, reason_against


def table() -> str:
    """In Markdown, with the reasons numbered below it."""
    reasons = [why for *_, why in RULES]
    lines = ["| | " + " | ".join(one.title for one in CAPABILITIES) + " |", "|---" * (1 + len(CAPABILITIES)) + "|"]
    for row in (*CAPABILITIES, *OTHERS):
        found = [None if one is row else reason_against(one, row) for one in CAPABILITIES]
        cells = [f"no ({reasons.index(why) + 1})" if why else "yes" for why in found]
        lines.append(f"| {row.title} | {' | '.join(cells)} |")
    return "\n".join([*lines, "", *(f"{at}. {why[0].upper()}{why[1:]}." for at, why in enumerate(reasons, 1))])


if __name__ == "__main__":
    print(table())

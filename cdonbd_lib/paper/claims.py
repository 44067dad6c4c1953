"""Formatting of claims and findings, shared by claims.html and the notebooks that hold the evidence."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from cdonbd_lib._utils.text import format_list
from cdonbd_lib.datasets.manifest import get_cohort_label, read_manifest
from cdonbd_lib.paper.reported import REPORTED_VALUES
from cdonbd_lib.paper.verdicts import (
    CONTRADICTED,
    MIN_GROUP_SIZE,
    RELATIVE_MARGIN,
    RULE_VARIANTS,
    SUPPORTED,
    VERDICT_DEFINITIONS,
    ClaimRecord,
    combine_verdicts,
)
from cdonbd_lib.report.page import Page
from cdonbd_lib.report.tables import format_value

FACTS = "facts"  # the `finding` of claims that need no model
COLUMNS = [
    "source", "claim", "paper", "measured", "all_templates", "all_templates_shuffled", "verdict", "rule", "cohort",
    "note", "finding", "decides", "reason", "unit", "no_effect", "n", "measured_low", "measured_high",
    "all_templates_low", "all_templates_high", "found", "settings", *RULE_VARIANTS,
]  # fmt: skip
TEXT_COLUMNS = ["unit", "cohort", "reason", "note", "settings"]
FORMAT_BY_UNIT = {"%": "percent", "points": "points", "AUC": "score", "regions": "count"}
UNIT_SUFFIXES = {"%": "%", "points": " points", "regions": " regions"}
PROTOCOL_HEADINGS = {
    "measured": "Leak-free",
    "all_templates": "All-subject templates",
    "all_templates_shuffled": "All-subject, shuffled labels",
}
Record = Mapping[Any, Any]


def build_claims_table(records: Sequence[ClaimRecord]) -> pd.DataFrame:
    """Tabulate `records`, and fill the placeholders of each reason with the estimates of the three protocols."""
    claims = pd.DataFrame(records, columns=COLUMNS)
    reasons = []
    for claim in claims.to_dict("records"):
        estimates = [_format_estimate(claim, column, with_unit=True) for column in PROTOCOL_HEADINGS]
        reasons.append(claim["reason"].format(*estimates))
    return claims.assign(reason=reasons)


def show_claims(page: Page, name: str, records: Sequence[ClaimRecord]) -> None:
    """Show `records` and their verdicts on `page` as the table claims_`name`, which notebook 13 collects."""
    claims = build_claims_table(records)
    table_name = f"claims_{name}"
    view = format_claims(claims)
    sources = format_list(claims["source"].unique().tolist())
    if _has_only_facts(claims):
        page.table(table_name, claims, f"Facts reported in {sources}, and the recomputed values.", view=view)
        return
    findings = build_findings_table(claims)
    titles = format_list([f"“{title}”" for title in findings["finding"]])
    unit = ", and gains in percentage points" if (claims["rule"] == "gain").any() else ""
    caption = f"The rows marked ► decide {titles} ({sources}), with 95% confidence intervals{unit}."
    page.table(table_name, claims, caption, view=view, marked=claims["decides"].tolist())
    for finding in findings.itertuples():
        reasons = _summarize_claims(claims[claims["finding"] == finding.id])
        page.say("\n".join([f"“{finding.finding}”: {finding.verdict}.", *reasons]))


def build_findings_table(claims: pd.DataFrame) -> pd.DataFrame:
    """Return one row per finding, with its verdict, its verdict under each of `RULE_VARIANTS`, and a summary."""
    findings: list[Record] = []
    model_claims = _fill_missing_text(claims[claims["finding"] != FACTS])
    for finding_id, rows in model_claims.groupby("finding", sort=False):
        deciding_rows = rows[rows["decides"]]
        verdicts = {column: combine_verdicts(deciding_rows[column]) for column in ("verdict", *RULE_VARIANTS)}
        findings.append(
            {
                "id": finding_id,
                "finding": REPORTED_VALUES["findings"][finding_id],
                **verdicts,
                "unsettled": verdicts["worse_seeds"] != verdicts["better_seeds"],
                "summary": " ".join(_summarize_claims(rows)),
                "kind": "model",
                **deciding_rows.filter(["evidence", "source", "settings"]).iloc[0].to_dict(),
            }
        )
    return pd.DataFrame(findings)


def format_claims(claims: pd.DataFrame) -> pd.DataFrame:
    """Format `claims` as a table of strings. A table that holds only facts gets different columns."""
    if _has_only_facts(claims):
        return _format_facts(claims)
    return pd.DataFrame(_format_cells(claim) | {"Claim": _format_title(claim)} for claim in claims.to_dict("records"))


def build_claims_context(findings: pd.DataFrame, claims: pd.DataFrame) -> dict[str, object]:
    """Build the template context of claims.html from the findings table and the claims table."""
    claims = _fill_missing_text(claims)
    is_measured = claims["n"].notna()
    remarks = claims["note"].where(is_measured, claims["reason"])  # an unmeasured claim shows its reason
    rows = [
        claim | {"cells": _format_cells(claim), "sample": _describe_sample(claim), "fact": _format_fact_value(claim)}
        for claim in claims.assign(remark=_mask_duplicates(remarks)).to_dict("records")
    ]
    sections = findings.to_dict("records")
    for finding in sections:
        finding["claims"] = [row for row in rows if row["finding"] == finding["id"]]
        finding["lines"] = _summarize_claims(claims[(claims["finding"] == finding["id"]) & is_measured])
    cohort_names = dict.fromkeys(name for cohorts in claims["cohort"] for name in cohorts.split(" + ") if name)
    return {
        "verdicts": {
            "findings": sections,
            "facts": [row for row in rows if row["finding"] == FACTS],
            "cohorts": list(map(read_manifest, cohort_names)),
            "definitions": VERDICT_DEFINITIONS,
            "threshold": f"{1 - RELATIVE_MARGIN:.0%}",
            "min_group_size": MIN_GROUP_SIZE,
        }
    }


def _has_only_facts(claims: pd.DataFrame) -> bool:
    return set(claims["finding"]) <= {FACTS}


def _mask_duplicates(texts: pd.Series) -> pd.Series:
    """Replace every repetition in `texts` with ""."""
    return texts.mask(texts.duplicated(), "")


def _fill_missing_text(claims: pd.DataFrame) -> pd.DataFrame:
    """Restore the empty strings of `TEXT_COLUMNS`, which are read from CSV as NaN."""
    return claims.assign(**{name: claims[name].astype(object).fillna("") for name in TEXT_COLUMNS})


def _format_facts(facts: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "Fact": f"{fact['claim']} ({fact['source']})",
            "Reported": _format_reported_value(fact),
            "Recomputed": _format_fact_value(fact),
            "Verdict": fact["verdict"],
            "Basis": fact["reason"],
        }
        for fact in facts.assign(reason=_mask_duplicates(facts["reason"])).to_dict("records")
    )


def _format_fact_value(fact: Record) -> str:
    """Format the recomputed value. A percentage gets one more digit than in the paper, to rule out rounding."""
    return f"{fact['found']:.2%}" if fact["unit"] == "%" else _format_number(fact, "found")


def _format_estimate(claim: Record, column: str, with_unit: bool = False) -> str:
    """Format the estimate in `column` with its confidence interval, if any. A percentage always has its % sign."""
    value, low, high = (_format_number(claim, column + suffix) for suffix in ("", "_low", "_high"))
    if not value:
        return "none" if with_unit else ""
    if with_unit and claim["unit"] == "regions":
        return f"a count of {value}"
    if with_unit or claim["unit"] == "%":
        value += UNIT_SUFFIXES.get(claim["unit"], "")
    return f"{value} ({low} to {high})" if low else value


def _format_number(claim: Record, column: str) -> str:
    return format_value(claim.get(column), FORMAT_BY_UNIT.get(claim["unit"], "number"))


def _format_reported_value(claim: Record) -> str:
    if claim["rule"] == "overlap":
        return "most"
    if pd.isna(claim["paper"]):
        return {"gain": "any gain", "regions": "some", "rank": "above 0.5"}.get(claim["rule"], "")
    return _format_number(claim, "paper") + UNIT_SUFFIXES.get(claim["unit"], "")


def _describe_sample(claim: Record) -> str:
    """Return the cohorts and the sample size of `claim`, or "" if it was not measured."""
    if pd.isna(claim["n"]):
        return ""
    labels = map(get_cohort_label, claim["cohort"].split(" + "))
    return f"{' pooled with '.join(labels)}, n = {claim['n']:.0f}"


def _format_title(claim: Record) -> str:
    """Return the text of `claim`, followed by its sample if it was measured."""
    sample = _describe_sample(claim)
    return f"{claim['claim']} ({sample})" if sample else claim["claim"]


def _format_cells(claim: Record) -> dict[str, str]:
    estimates = {heading: _format_estimate(claim, column) for column, heading in PROTOCOL_HEADINGS.items()}
    return {
        "Claim": claim["claim"],
        **estimates,
        "Reported": _format_reported_value(claim),
        "Verdict": claim["verdict"],
    }


def _summarize_claims(claims: pd.DataFrame) -> list[str]:
    """List the reasons of the deciding claims, then the secondary claims that are supported or contradicted."""
    claims = _fill_missing_text(claims)
    is_primary = claims["claim"].isin(claims["claim"][claims["decides"]])
    lines = [
        f"{_format_title(claim)}. {claim['reason']}" if _describe_sample(claim) else claim["reason"]
        for claim in claims[is_primary].to_dict("records")
    ]
    is_conclusive = claims["verdict"].isin([SUPPORTED, CONTRADICTED]) & (claims["rule"] != "value")
    for claim in claims[~is_primary & is_conclusive].to_dict("records"):
        leak_free = _format_estimate(claim, "measured", with_unit=True)
        sample = _describe_sample(claim)
        lines.append(f"The secondary claim “{claim['claim']}” is {claim['verdict']} ({sample}): {leak_free} leak-free.")
    return list(dict.fromkeys(lines))

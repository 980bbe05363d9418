"""Numbers and dates as people and spreadsheets write them."""

import numpy as np
import pandas as pd

MISSING = r"|n/?a|n\.a\.|<na>|nan|nat|null|none|[?.–-]|[+-]?inf(inity)?|#n/a|#[a-z/0]+[!?]"
DECIMAL_MARKS = (".", ",")
DATE_FORMATS = ("year first", "day first", "month first", "month named")
MONTH_NAME = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
EPOCH = pd.Timestamp(0, tz="UTC")


def is_missing(cells: pd.Series) -> np.ndarray:
    return cells.str.lower().str.fullmatch(f"(?:{MISSING})").to_numpy(bool)


def to_numbers(cells: pd.Series, spelling: str) -> np.ndarray:
    """The cells as floats, with NaN for any that is not spelled so. Dates count in days."""
    codes, distinct = pd.factorize(cells)
    parse = _numbers if spelling in DECIMAL_MARKS else _days
    values = parse(pd.Series(distinct, dtype=str), spelling).to_numpy(np.float64, na_value=np.nan)
    return np.where(np.isfinite(values), values, np.nan)[codes]


def to_date(days: float) -> str:
    moment = (EPOCH + pd.Timedelta(days=days)).round("s")
    return f"{moment:%Y-%m-%d %H:%M:%S}".removesuffix(" 00:00:00")


def best_spellings(cells: pd.Series, spellings: tuple[str, ...]) -> tuple[list[str], float]:
    """Those of `spellings` that read the most cells, and their share of the distinct ones."""
    filled = cells.drop_duplicates()
    filled = filled[~is_missing(filled)]
    if filled.empty:
        return list(spellings), 0.0
    shares = [np.isfinite(to_numbers(filled, spelling)).mean() for spelling in spellings]
    return [s for s, share in zip(spellings, shares, strict=True) if share == max(shares)], max(
        shares
    )


def _numbers(cells: pd.Series, decimal: str) -> pd.Series:
    group = "," if decimal == "." else "."
    if decimal == "." and cells.str.fullmatch(r"-?[0-9.]*(?:[eE][+-]?[0-9]+)?").all():
        return pd.to_numeric(cells, errors="coerce")
    text = cells.str.normalize("NFKC").str.replace("−", "-")
    text = text.str.replace(r"[ $€£¥₹%'’]", "", regex=True)
    # Accountants write a loss as (12) or 12-.
    text = text.str.replace(r"^\((.*)\)$", r"-\1", regex=True)
    text = text.str.replace(r"^([^-]+)-$", r"-\1", regex=True)
    whole = rf"[1-9][0-9]{{0,2}}(?:[{group}][0-9]{{2,3}})*[{group}][0-9]{{3}}|[0-9]*"
    fits = text.str.fullmatch(rf"[+-]?(?:{whole})(?:[{decimal}][0-9]*)?(?:[eE][+-]?[0-9]+)?")
    plain = text.where(fits, "").str.replace(group, "").str.replace(decimal, ".")
    return pd.to_numeric(plain, errors="coerce") / np.where(cells.str.contains("%"), 100, 1)


def _days(cells: pd.Series, order: str) -> pd.Series:
    if order == "month named":
        fits = cells.str.match(f"(?i)([0-9]{{1,2}}[ .-]+)?({MONTH_NAME})[a-z]*[ .,0-9-]+[0-9]{{4}}")
        moments = pd.to_datetime(cells.where(fits), format="mixed", errors="coerce", utc=True)
        return (moments - EPOCH) / pd.Timedelta(days=1)
    first, second, year = r"([0-9]{1,2})", r"([0-9]{1,2})", r"([0-9]{4})"
    pattern, iso = {
        "year first": (f"^{year}[-/.]{first}[-/.]{second}", r"\1-\2-\3"),
        "day first": (f"^{first}[-/.]{second}[-/.]{year}", r"\3-\2-\1"),
        "month first": (f"^{first}[-/.]{second}[-/.]{year}", r"\3-\1-\2"),
    }[order]
    text = cells.str.replace(pattern, iso, regex=True).where(cells.str.match(pattern))
    moments = pd.to_datetime(text, format="ISO8601", errors="coerce", utc=True)
    return (moments - EPOCH) / pd.Timedelta(days=1)

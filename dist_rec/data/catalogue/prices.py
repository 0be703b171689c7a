"""Cells such as `10.00 USD`, `$10.00` and `10,00 €`, which are numbers if they share their currency."""

from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.data.read.columns import BLANKS

# Any three capitals will not do, since `500 GSM` and `12 PCS` are no prices.
_CODES = """AED ARS AUD BDT BGN BHD BRL CAD CHF CLP CNY COP CZK DKK EGP EUR GBP GHS HKD HUF IDR ILS INR ISK
    JOD JPY KES KRW KWD KZT LKR MAD MXN MYR NGN NOK NZD OMR PEN PHP PKR PLN QAR RMB RON RSD RUB SAR SEK SGD
    THB TND TRY TWD UAH USD UYU VND ZAR"""
_WORDS = "kr zł kč lei лв руб грн fr rs rp rm tl euro euros 円 元 원"
_CURRENCY = rf"(?:[A-Z]{{0,3}}\p{{Sc}}[A-Z]{{0,3}}|(?i:{'|'.join((_CODES + ' ' + _WORDS).split())})\.?)?"
_PRICE = (
    rf"^(?P<sign>-?)(?P<before>{_CURRENCY})\p{{Zs}}*(?P<amount>-?\.?\d(?:[\d.,'’\p{{Zs}}]*\d)?)(?:[.,][-–]+)?"
    rf"\p{{Zs}}*(?P<after>{_CURRENCY})$"
)


class Prices(NamedTuple):
    amounts: pa.Array  # as they are written; null for a blank cell
    currencies: list[str]  # a bare number has none


def as_prices(cells: pa.Array) -> Prices | None:
    """Return None unless all the cells are amounts, and some have a currency."""
    is_blank = pc.is_in(pc.utf8_lower(cells.fill_null("")), pa.array(BLANKS, cells.type))
    for some in slice(100), slice(None):  # most columns are ruled out by their first cells
        parts = pc.extract_regex(cells[some], _PRICE)
        if not pc.all(pc.or_(parts.is_valid(), is_blank[some])).as_py():
            return None
    sign, before, amount, after = parts.flatten()
    nothing = pa.scalar("", cells.type)
    named = pc.binary_join_element_wise(before, after, nothing).drop_null().unique().to_pylist()
    currencies = sorted({name.upper().removesuffix(".") for name in named} - {""})
    return Prices(pc.binary_join_element_wise(sign, amount, nothing), currencies) if currencies else None


def decimal_mark(prices: Prices, usual: str | None = None) -> str | None:
    """Return the mark that the amounts show, else the `usual` one, or None if it cannot be told.

    Hardly a price has three decimals, so `$1,200` and `1.200 €` each follow their currency's own custom.
    """
    amounts = prices.amounts
    for name, mark, other in ("point", r"\.", ","), ("comma", ",", r"\."):
        if _any(amounts, rf"{mark}(\d\d?|\d{{4,}})$|^-?0{mark}|{other}.*{mark}|{other}.*{other}"):
            return name
    if usual or not _any(amounts, "[.,]"):
        return usual or "point"
    if prices.currencies[0] in ("€", "EUR"):
        return None if _any(amounts, ",") else "comma"
    return None if _any(amounts, r"\.") else "point"


def as_numbers(prices: Prices, decimal: str | None) -> pa.Array | None:
    """Return the amounts as floats, or None if one does not fit this decimal mark."""
    mark, thousands = (",", r"[.'’\p{Zs}]") if decimal == "comma" else (r"\.", r"[,'’\p{Zs}]")
    whole = rf"\d*|\d{{1,3}}({thousands}\d{{2,3}})*{thousands}\d{{3}}"
    fits = pc.match_substring_regex(prices.amounts, rf"^-?({whole})({mark}\d+)?$")
    if not (decimal and pc.all(fits).as_py()):
        return None
    plain = pc.replace_substring_regex(prices.amounts, thousands, "")
    return pc.replace_substring(plain, ",", ".").cast(pa.float64())


def why_not_numbers(cells: pa.Array) -> str | None:
    """Return what keeps a column of prices from being numbers, or None if it is no such column."""
    prices = as_prices(cells)
    if prices is None:
        return None
    if len(prices.currencies) > 1:
        one, other = prices.currencies[:2]
        return f"its prices are in several currencies, such as {one} and {other}; convert them to one"
    return "its prices have a currency; train with decimal=point or decimal=comma to read them as numbers"


def _any(texts: pa.Array, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(texts, pattern)).as_py())

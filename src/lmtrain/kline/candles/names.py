"""What people call the columns of a candle file, and what stands where a symbol could without being one."""

import re
import unicodedata
from functools import lru_cache
from typing import NamedTuple

PRICES = ["open", "high", "low", "close"]
CHANNELS = [*PRICES, "volume", "amount"]
COLUMNS = ["symbol", "timestamps", *CHANNELS]
ADJUSTED, SPLIT = "adjusted close", "split"  # the roles of the columns that say how to adjust the prices
COVARIATE = "covariate "  # starts the name of a further column that the user asked for, so that it clashes with none

# Each role's names, without case, spaces or marks. Those of one line rank alike, and above those of the next.
_NAMES = {
    "timestamps": [
        "timestamps timestamp date time datetime datetimes dates ts dt dtyyyymmdd tradedate tradetime tradingdate "
        "tradingday opentime starttime timeopen timeperiodstart begin bob unix unixtime unixtimestamp epoch "
        "日期 时间 日期时间 交易日期 交易时间 交易日 时间戳 开盘时间 時間 日期時間",
        "day period hour start t ds closetime endtime eob 收盘时间",
    ],
    "symbol": [
        "symbol ticker sym tic tscode stockcode securitycode secid orderbookid "
        "股票代码 证券代码 基金代码 指数代码 股票代碼",
        "code pair instrument instrumentid uniqueid itemid 代码 代碼 合约 合约代码 交易对",
        "stock asset security contract coin 品种 标的",
        "name 名称 股票名称 证券名称 证券简称 名稱",
    ],
    "open": ["open opening 开盘 开盘价 今开 今开盘 開盤 開盤價", "o first 开"],
    "high": ["high highest 最高 最高价 最高價", "h hi max 高"],
    "low": ["low lowest 最低 最低价 最低價", "l lo min 低"],
    "close": ["close closing closelast 收盘 收盘价 今收 今收盘 收盤 收盤價", "c last price ltp 收 最新价 价格", "y"],
    "volume": [
        "volume vol volumefrom basevolume baseassetvolume realvolume sharestraded totaltradedquantity tottrdqty "
        "成交量 交易量 成交数量 成交股数 成交股數",
        "v quantity tradedquantity quantitytraded totalquantity noofshares noofshrs 量 总手",
    ],
    "tick_volume": ["tickvol tickvolume"],
    "amount": [
        "amount amt money volumeto quotevolume quoteassetvolume dollarvolume totalturnover tottrdval "
        "成交额 成交金额 交易额 成交額 成交金額",
        "turnover 金额",  # beside an amount, a turnover is a rate
    ],
}
_RANKED = {
    name: (role, rank) for role, lines in _NAMES.items() for rank, line in enumerate(lines) for name in line.split()
}
_ABBREVIATIONS = {
    short: word
    for word, shorts in {
        "total": "tot ttl",
        "traded": "trd trad tradg",
        "quantity": "qnty qty",
        "price": "pric prc",
        "open": "opn",
        "high": "hgh",
        "low": "lw",
        "close": "cls",
        "ticker": "tckr",
        "symbol": "symb",
    }.items()
    for short in shorts.split()
}
# Beside a name, the first words change nothing, and the second make it another thing, as in "Prev Close".
_FILLERS = {"price", "px", "utc", "gmt", "local", "ms"}
_DERIVED = re.compile(
    r"\d+|prev|previous|pre|next|last|lag|avg|average|mean|[se]?ma|change|chg|pct|percent|ratio|rate|diff|delta|return|"
    r"week|year|interest|int|buy|sell|taker|up|down|expiry|expiration|dividend|updated?|created|zone"
)
_WHEN = "(time|timestamp|date|ts|dt|at|period|interval|window|bucket|bar|candle|kline|时间|日期)"

_INTERVAL = (
    r"(?:PERIOD_)?(?:M|H|D|W|MN)\d{1,2}|\d{1,3}[ _-]?(?:s|sec|m|min|minute|h|hr|hour|d|day|w|wk|week|mo|month)s?"
)
_SETTING_WORDS = "daily|weekly|monthly|hourly|minute|hour|day|true|false|USD|USDT"
_KINDS = r"spot|futures?|perp(etual)?s?|swap|margin|linear|inverse|options?|stocks?|equity|crypto|forex|cfd|bid|ask|mid"
_SETTING = re.compile(f"{_INTERVAL}|{_SETTING_WORDS}|{_KINDS}", re.IGNORECASE)
_VENUE = re.compile(
    r"nyse|nasdaq|amex|arca|bats|cme|cbot|nymex|comex|lse|xetra|euronext|eurex|nse|bse|tsx|asx|hkex|sse|szse|sh|sz|"
    r"x(nys|nas|lon|etr|shg|she|hkg|tks)|binance|coinbase|kraken|bitstamp|bitfinex|bitmex|bybit|okx|kucoin|huobi|oanda",
    re.IGNORECASE,
)
# As AAPL, BRK-B, ^GSPC, EURUSD=X, DGS10, 7203, 600519.SH and Bloomberg's "IBM US Equity".
_TICKER = re.compile(r"(?=.*([A-Z]|\d{4}))[\^$.]?[A-Z\d][A-Z\d.:/=_&! -]*( (Equity|Index|Curncy|Comdty))?", re.ASCII)
_TICKERS_LIKE_PRICES = {"O", "H", "L", "C", "Y", "OPEN", "LOW", "HI", "MAX"}
_NO_PRICE = re.compile(r"dividends?|splits?|ratio|factor|change|chg|returns?|weights?|labels?|class|count|id|eps")
_TOTAL = re.compile(r"(grand )?(total[es]?|sum(me)?|gesamt|average|avg|mean)\b|合计|总计|平均", re.IGNORECASE)
_EXCHANGES = {"exchange", "market", "venue", "mic", "交易所", "市场"}
_SYMBOL_PARTS = {*_EXCHANGES, "series", "class", "board", "segment", "quote", "currency", "expiry"}


class Name(NamedTuple):
    role: str
    rank: int  # lower is more certain
    qualifier: str = ""  # the other words, as the `bid` of "Bid Close"

    @property
    def is_adjusted(self) -> bool:
        return "adj" in self.qualifier


def words_of(label: str) -> list[str]:
    """Split a label into words, without the number of "1. open" or the one that pandas adds in "Close.1"."""
    label = re.sub(r"^\d[a-z]?\. |\.\d$", "", unicodedata.normalize("NFKC", label).strip()).replace("%", " pct")
    return re.findall(r"[a-z]+|\d+|[^\W\da-z_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", label).lower())


@lru_cache(maxsize=4096)
def name_of(label: str) -> Name | None:
    words = [_ABBREVIATIONS.get(word, word) for word in words_of(label)]
    plain = [word for word in words if word not in _FILLERS]
    for whole in ("".join(words), "".join(plain)):
        if whole in _RANKED:
            return Name(*_RANKED[whole])
    known = {(role, rank) for role, rank in filter(None, map(_RANKED.get, plain)) if rank == 0}
    others = [word for word in plain if _RANKED.get(word) not in known]
    if len(known) != 1 or len(others) > 2 or any(map(_DERIVED.fullmatch, others)):
        return None
    return Name(*known.pop(), " ".join(others))


def is_adjusted_close(label: str) -> bool:
    return bool(
        re.fullmatch(r"adj(usted)?(close)?(price)?|closeadj(usted)?|[前后]?复权收盘价?", "".join(words_of(label)))
    )


def is_split_ratio(label: str) -> bool:
    return bool(re.fullmatch(r"(stock|share)?splits?(coefficient|coef|ratio|factor)?", "".join(words_of(label))))


def is_start(label: str) -> bool:
    """Whether a column of times with this label says when a candle opens, as `timeOpen` and `window_start` do."""
    return _names_an_edge(label, "open|opened|opening|start|started|starts|begin|beginning|begins|from|bob|开盘|开始")


def is_end(label: str) -> bool:
    return _names_an_edge(label, "close|closed|closing|end|ended|ending|ends|to|until|eob|收盘|结束")


def is_bare_time(label: str) -> bool:
    """Whether the label says no more than `period` or `bucket_time` does."""
    return bool(re.fullmatch(f"{_WHEN}+", "".join(words_of(label))))


def _names_an_edge(label: str, edges: str) -> bool:
    is_price = role_of(label) in CHANNELS and not any(re.fullmatch(_WHEN, word) for word in words_of(label))
    return not is_price and bool(re.fullmatch(f"{_WHEN}*({edges}){_WHEN}*", " ".join(_other_words(label))))


def _other_words(label: str) -> list[str]:
    return [word for word in words_of(label) if word not in _FILLERS and not re.fullmatch(f"{_WHEN}+", word)]


def role_of(label: str) -> str | None:
    name = name_of(label)
    return name.role if name else None


def is_plain_role(label: str) -> bool:
    """Whether the label is a usual name of a candle's column, with no other word."""
    name = name_of(label)
    return bool(name and name.rank == 0 and not name.qualifier)


def is_setting(cell: str) -> bool:
    """Whether the cell is a setting of a download, such as `H1`, `USD` or `spot`."""
    return bool(_SETTING.fullmatch(cell))


def is_venue(cell: str) -> bool:
    """Whether the cell is the name of a well-known exchange."""
    return bool(_VENUE.fullmatch(cell))


def is_total(cell: str) -> bool:
    """Whether the cell titles a row of totals, as `Total (22 days)` does."""
    return bool(_TOTAL.match(cell.strip()))


def is_ticker(label: str) -> bool:
    return len(label) <= 40 and bool(_TICKER.fullmatch(label)) and not re.fullmatch(r"\d+\.\d+", label)


def lists_tickers(labels: list[str]) -> bool:
    """Whether a header's names of prices are only tickers among others, as Citigroup's C and Lowe's LOW are."""
    roles = list(map(role_of, labels))
    prices = [re.split(r"\W", label)[0] for label, role in zip(labels, roles, strict=True) if role in PRICES]
    others = sum(is_ticker(label) and not role for label, role in zip(labels, roles, strict=True))
    are_side_by_side = any(set(roles[col : col + len(PRICES)]) == set(PRICES) for col in range(len(roles)))
    return _TICKERS_LIKE_PRICES.issuperset(prices) and others >= len(prices) and not are_side_by_side


def is_no_price(label: str) -> bool:
    """Whether the label says that its numbers are something else, such as volumes or dividends."""
    is_other_role = role_of(label) in ("volume", "tick_volume", "amount") and len(label) > 3  # V and AMT are tickers
    return is_other_role or any(map(_NO_PRICE.fullmatch, words_of(label)))


def is_exchange(label: str) -> bool:
    return not _EXCHANGES.isdisjoint(words_of(label))


def is_part_of_symbol(label: str) -> bool:
    return not _SYMBOL_PARTS.isdisjoint(words_of(label)) and set(words_of(label)) <= {
        *_SYMBOL_PARTS,
        "id",
        "code",
        "name",
        "date",
    }

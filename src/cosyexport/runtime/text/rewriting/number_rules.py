"""Which spans with digits are read out, and as what. A span that no rule takes stays as it is written.

wetext does the reading. Left to itself it takes 12.5 for a date and 2345 for a year, so it is given one span at a time,
in a form that it cannot mistake.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from cosyexport.runtime.text.sentences import HAN


class Rule(NamedTuple):
    span: re.Pattern[str]
    reading: str  # a format string over the span's groups; `spelling.py` has the specs, and "{0}" changes nothing
    after: re.Pattern[str] | None  # what the text before the span must end in


MONTH = (
    "(?:January|February|March|April|May|June|July|August|September|October|November|December"
    r"|(?:Jan|Feb|Mar|Apr|Aug|Sept?|Oct|Nov|Dec)\.?|Jun|Jul)"
)
COMPARISON = "(?:[<>]=?|[≤≥])"

# A span is a whole word: not the 5 of "H5N1", "v1.5", "a.com/5", "HK$5" or "5^2".
_LETTER = rf"[^\W{HAN}]"
_JOINER = r"[-–−.,:/\\@^+*=~×÷']"
_WORD_START = rf"(?<!{_LETTER})(?<!{_LETTER}{_JOINER})(?<![-−–.$€£¥₹₩₽%])(?<!%[-–~])"
_START = rf"{_WORD_START}(?<!\d )(?!(?<=\d，)\d{{3}})"  # "1 500" and "1，500" may be one number or two
_WORD_END = rf"(?!{_LETTER}|[%‰°℃℉$€£¢]|{_JOINER}[$€£¥]?{_LETTER})"
_END = rf"{_WORD_END}(?! \d|，\d{{3}}(?!\d))"

_NUMBER = r"(?:[1-9]\d{0,2}(?:,\d{3}){1,4}|[1-9]\d{0,8}(?:000){0,2}|0)(?:\.\d{1,12})?"
_SIGNED = rf"[-−]?{_NUMBER}"
_TO = "[-–~]"
_YEAR = r"(?:1[1-9]|20)\d\d"
_DAY = r"(?:3[01]|[12]\d|0?[1-9])"
_ORDINAL_END = "(?:st|nd|rd|th)"
_ISO_DATE = rf"{_YEAR}-(?:0[1-9]|1[0-2])-(?:3[01]|[12]\d|0[1-9])"
_HOUR = r"(?:2[0-3]|1\d|0?\d)"
_CLOCK = rf"{_HOUR}:[0-5]\d"
_DIGIT_GROUPS = r"\d{2,20}(?:[- ]\d{2,8}){0,4}"
_NAME = r"([A-Z][A-Za-z]{1,19})-([1-9]\d?(?:\.\d)?)"
_METRIC = "kg|km/h|km|cm|mm|ml|°C|℃"

_AM_PM = r" ?([ap]\.?m|[AP]\.?M)"
_PLURAL = r" (?!(?:was|has|his|this|its|is|as)\b)(?:[a-z]{2,16}s|people|men|women|children|feet)\b"
_DATE_ENDS = r"(?! (?!(?:at|in|to|and|or|is|was|for|from|through|until|with|by|the|we|it|when)\b)[a-z])"
_UNITS = rf" ?(?:%|{_METRIC}|°F|mg|mph|ft|lbs?|ms|[MGT]B|[kMG]?Hz)"
_SCALE = r"(?: (?:thousand|[mb]illion|trillion)|[MB])?"
_IS = r"(?: is| was|:)? #?"
_MORE_MONEY = r"(?i: (?:k|m|bn|mn|[mb]illion|trillion|dollars?)\b)"
_PHONE = r"(?:1-)?(?:\(\d{3}\) ?|\d{3}[-.])\d{3}[-.]\d{4}|\d{3}-0\d{3}"
_CODE = rf"(?i:\b(?:(?:pass)?code|pin|otp|zip|extension|dial|ending in|(?:phone|account|order|card) number)){_IS}"
_LABEL = rf"(?i:\b(?:call|text|number|id|account|order|flight|no\.)){_IS}|#"

_ZH_CLOCK = rf"(?!0?0:){_CLOCK}"
_ZH_SCALE = "([万萬亿億]*+)(?![元美欧歐英日千百])"
_ZH_PHONE = r"1[3-9]\d(?:[- ]?\d{4}){2}|[48]00-\d{3,4}-\d{3,4}"
_ZH_CODE = "(?:[电電][话話]|[热熱][线線]|[码碼号號打]|[邮郵][编編]|[订訂][单單]|QQ)[是为為: ]{0,2}"
_ZH_COUNTED = " ?[元块塊个個次部台人名条條位件万萬亿億多分米年天张張本只吨噸份户戶]"


def _rule(span: str, reading: str, after: str = "", start: str = _START, end: str = _END) -> Rule:
    return Rule(re.compile(f"{start}(?:{span}){end}"), reading, re.compile(rf"(?:{after})\Z") if after else None)


# The first rule that fits is taken. None looks further than `numbers.REACH` beyond a digit.
RULES = {
    "en": [
        # Comparisons, dates and times
        _rule(rf"(?!<3\b)({COMPARISON}) ?(?=[-$€£]?\d)", "{1:sign} ", r"\A|[\s(]", end=""),
        _rule(rf"{MONTH} {_DAY}{_ORDINAL_END}?,? {_YEAR}|{_DAY} {MONTH} {_YEAR}", "{0:wetext}", end=_WORD_END),
        _rule(_ISO_DATE, "{0:wetext}", end=_WORD_END),
        _rule(rf"{MONTH} {_DAY}(?:{_ORDINAL_END}|{_DATE_ENDS})|{_DAY} {MONTH}(?<!\.){_DATE_ENDS}", "{0:wetext}"),
        _rule(rf"(1[0-2]|[1-9])(?::00)?{_AM_PM}", "{1:amount} {2:upper}", start=_WORD_START, end=r"\b"),
        _rule(rf"({_CLOCK}){_AM_PM}", "{1:wetext} {2:upper}", start=_WORD_START, end=r"\b"),
        _rule(_CLOCK, "{0}", r"(?i:ratio|scale|odds|score)\D{0,12}"),
        _rule(rf"({_CLOCK}){_TO}({_CLOCK})", "{1:wetext} to {2:wetext}"),
        _rule(rf"{_CLOCK}(?! (?:ratio|scale|odds))", "{0:wetext}", start=_WORD_START),
        # Money and measures
        _rule(rf"([$€£])({_NUMBER}){_TO}\1?({_NUMBER}{_SCALE})", "{2:amount} to {3:money{1}}"),
        _rule(rf"([$€£])({_NUMBER}{_SCALE})(?!{_MORE_MONEY})", "{2:money{1}}"),
        _rule(rf"([$€£])({_NUMBER})/(hour|day|week|month|year)", "{2:money{1}} per {3}"),
        _rule(rf"({_NUMBER})%?{_TO}({_NUMBER}{_UNITS})", "{1:amount} to {2:measure}"),
        _rule(rf"{_SIGNED}{_UNITS}", "{0:measure}"),
        _rule(rf"({_NUMBER}) ?m(?= (?:high|tall|long|wide|deep|away)\b)(?<!\b1 m)(?<!\b1m)", "{1:amount} meters"),
        # Digits that are no amount
        _rule(rf"{_PHONE}|0\d{{2,19}}", "{0:digits}"),
        _rule(r"\d{3}-\d{4}", "{0:digits}", r"(?i:\b(?:call|dial|phone|number|text|fax|tel)\b)\D{0,12}"),
        _rule(rf"(?=\d{{3}}){_DIGIT_GROUPS}(?!{_PLURAL})", "{0:digits}", _CODE),
        _rule(rf"\d{{3,}}(?!{_PLURAL})", "{0}", _LABEL),
        _rule(rf"\d{{8,}}(?<!000)(?!{_PLURAL})", "{0}"),
        # Years, ranges and plain numbers
        _rule(rf"({_YEAR}){_TO}({_YEAR})(?!{_PLURAL})", "{1:wetext} to {2:wetext}"),
        _rule(
            rf"{_YEAR}(?!{_PLURAL})",
            "{0:wetext}",
            rf"(?:\b(?i:in|since|until|before|after|by|from|year)|{_YEAR} to|{MONTH}) ",
        ),
        _rule(rf"(?:19|20)\d\d(?!{_PLURAL})", "{0}"),  # a year or a count
        _rule(rf"(?!\d{{3}}-\d{{4}}){_NUMBER}{_TO}{_NUMBER}", "{0:range}"),
        _rule(rf"[1-9]\d{{0,2}}{_ORDINAL_END}|(?:1/[2348]|2/3|3/4)(?= (?:of|cup|teaspoon|tablespoon))", "{0:wetext}"),
        _rule(_NAME, "{1} {2:amount}"),
        _rule(rf"{_NUMBER}(?=-[a-z]{{3}})", "{0:amount}", end=""),
        _rule(rf"{_SIGNED}(?! [b-zB-HJ-Z]\b(?!['’]))", "{0:amount}"),  # "5 m" may be meters, miles, minutes or millions
    ],
    "zh": [
        # Comparisons, dates, times and ordinals
        _rule(rf"(?<![-=])({COMPARISON}) ?(?=[-¥$]?\d)", "{1:sign}", start="", end=""),
        _rule(rf"{_YEAR}([-/.])(?:1[0-2]|0?[1-9])\1{_DAY}(?![日号號])", "{0:wetext}", end=_WORD_END),
        _rule(r"\d+[-:]\d+", "{0}", r"(?:比分|比例|比值|[战戰打]成|以)[是为為: ]{0,2}"),
        _rule(rf"{_ZH_CLOCK}(?::[0-5]\d)?|[1-9]\d?:\d", "{0:wetext}", start=_WORD_START),
        _rule(rf"({_ZH_CLOCK}){_TO}({_ZH_CLOCK})", "{1:wetext}到{2:wetext}", start=_WORD_START),
        _rule(rf"{_YEAR}(?= ?年)", "{0:amount}", "(?:[有了约約达達近]|超[过過]) ?"),
        _rule(rf"{_YEAR}(?= ?年(?:[前后後多]|的?[历歷]史))", "{0}"),  # a year or a length of time
        _rule(rf"({_YEAR}){_TO}({_YEAR})(?= ?年)", "{1:year}到{2:year}"),
        _rule(rf"{_YEAR}(?= ?(?:年|[届屆级級款版]))", "{0:year}"),
        _rule(r"0?([1-9]\d?)(?= ?(?:[月日号號楼樓班]|年[级級]))", "{1:amount}"),
        _rule(_NUMBER, "{0:ordinal}", "第 ?"),
        # Money and measures
        _rule(rf"([¥$€£])({_NUMBER}){_TO}\1?({_NUMBER}){_ZH_SCALE}", "{2:count}到{3:count}{4}{1:sign}"),
        _rule(rf"([¥$€£])({_NUMBER}){_ZH_SCALE}", "{2:count}{3}{1:sign}"),
        _rule(rf"({_NUMBER})%?{_TO}({_NUMBER}) ?%", "百分之{1:amount}到百分之{2:amount}"),
        _rule(rf"({_NUMBER}) ?%", "百分之{1:amount}"),
        _rule(rf"({_NUMBER})/({_NUMBER}) ?(mmHg)", "{1:amount}，{2:amount}{3:sign}"),
        _rule(rf"({_NUMBER}) ?(mAh|mmHg|kWh|mg)", "{1:count}{2:sign}"),
        _rule(rf"{_NUMBER} ?(?:{_METRIC}|m²)", "{0:measure}"),
        # Digits that are no amount
        _rule(rf"(?:{_ZH_PHONE})(?!{_ZH_COUNTED})|0\d{{1,19}}(?:-\d{{7,8}})?", "{0:digits}"),
        _rule(rf"(?=\d{{3}}){_DIGIT_GROUPS}(?! ?(?![的或和请請对對吗嗎报報咨联聯])[{HAN}])", "{0:digits}", _ZH_CODE),
        _rule(rf"\d{{3,}}(?!{_ZH_COUNTED})", "{0}", _ZH_CODE),
        _rule(rf"\d{{8,}}(?<!000)(?!{_ZH_COUNTED})", "{0}"),
        _rule(r"\d{3,}(?= ?(?:房|室|次列|航班|高校|[医醫]院))|\d0(?=[后後])|(?:19|20)\d\d(?![ \w])", "{0}"),  # names
        # Dashes, ranges and plain numbers
        _rule(rf"{_TO}(?=\d)", "到", rf"\d ?[{HAN}]{{1,2}}", start="", end=""),
        _rule(rf"[-−](?={_NUMBER} ?[%℃°度])", "负", start=_WORD_START, end=""),
        _rule(rf"[-−](?={_NUMBER})", "负", r"\A|[\s，。:、(是为為到至于於]", start=_WORD_START, end=""),
        _rule(rf"{_NUMBER}{_TO}{_NUMBER}(?={_ZH_COUNTED})|\d\d?(?:\.\d)?{_TO}\d\d?(?= ?[{HAN}])", "{0:range}"),
        _rule(r"(?:1/[2-9]|2/[35]|3/[458])(?=[的杯勺])", "{0:wetext}"),
        _rule(_NAME, "{1}{2:amount}"),
        _rule(r"2(?= ?[点點间間周週倍年])", "两"),
        _rule(rf"2(?= ?([{HAN}]{{1,2}}))", "{1:two}"),
        _rule(rf"{_NUMBER}(?! [a-z]{{1,2}}(?![a-z]))", "{0:amount}"),  # a unit that is left keeps its digits
    ],
}

SIGNS = {
    "en": {"<": "less than", ">": "more than", "<=": "at most", "≤": "at most", ">=": "at least", "≥": "at least"},
    "zh": {
        **{"<": "小于", ">": "大于", "<=": "小于等于", "≤": "小于等于", ">=": "大于等于", "≥": "大于等于"},
        **{"¥": "元", "$": "美元", "€": "欧元", "£": "英镑"},
        **{"mAh": "毫安时", "mmHg": "毫米汞柱", "kWh": "千瓦时", "mg": "毫克"},  # wetext reads their "m" as meters
    },
}

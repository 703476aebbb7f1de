"""Penn Treebank tokenization as in coco-caption: lowercased, without punctuation.

No token spans a space, so a caption is split at spaces and each distinct chunk is lexed once.
Within a chunk the longest match wins, and ties go to the earlier rule.
"""

from functools import cache, lru_cache
from itertools import chain

import regex

_LETTER = r"[\p{L}\p{M}]"
_ALNUM = r"[\p{L}\p{M}\p{Nd}]"
_WORD = rf"{_LETTER}{_ALNUM}*(?:[.!?]{_LETTER}{_ALNUM}*)*"
_ELIDED = rf"(?:[dDoOlL]'{_ALNUM})?{_ALNUM}+"
_COMPOUND = rf"{_ELIDED}(?:[-_‐‑]{_ELIDED})*"
_ACRONYM = r"[A-Za-z](?:\.[A-Za-z])+"
_HYPHENATED = rf"[A-Za-z0-9][A-Za-z0-9.,]*(?:-(?:{_ACRONYM}\.|[A-Za-z0-9]+))+"
_SLASHED_PART = r"[A-Za-z0-9]+(?:-[A-Za-z]+){0,2}"
_CLITIC = r"'(?i:[msd]|re|ve|ll)"
_URL_TAIL = r"""[^"<>|()]+[^"<>|.!?(){},-]"""

_ABBREVIATIONS = """
    jan feb mar apr jun jul aug sep sept oct nov dec mon tue tues wed thu thurs fri
    ala ariz calif colo conn ct dak fla ga ind kan kans ky md mich minn mo mont neb nev okla
    penn tenn va vt wis wisc wyo inc co cos corp pty ptys pte ltd plc rt bancorp dept bhd assn
    univ intl sys tel est ext sq jr sr bros ed.d ph.d blvd rd esq etc al seq bldg
    mr mrs ms dr drs prof profs sen sens rep reps atty attys lt col gen messrs gov govs adm rev
    maj sgt cpl pvt capt st ste ave pres lieut hon brig cmdr comdr pfc spc supt supts det mt ft
    adj adv asst assoc ens insp mlle mme msgr sfc invt elec natl mfg mtg vs alex wm jos cie cf
    treas
""".split()  # noqa: SIM905
# These are also ordinary words, so they count as abbreviations only when capitalized.
_CAPITALIZED_ABBREVIATIONS = "Ark|Az|Del|Ill|La|Mass|Miss|Ore|Pa|Tex|Wash"
_SPECIAL_WORDS = {*_ABBREVIATIONS, *_CAPITALIZED_ABBREVIATIONS.lower().split("|")}
_SPECIAL_WORDS |= {"cannot", "gonna", "wanna", "gotta", "lemme", "gimme"}

# A group named `token` marks the token; the rest of the match is context that counts for length.
_RULES = (
    r"(?i:(?P<token>can)not|(?P<token>gon|wan)na|(?P<token>got)ta|(?P<token>lem|gim)me)",
    r"(?i:(?P<token>'t)(?:is|was))",
    r"</?[A-Za-z!?][^<>]*>",
    rf"(?P<token>{_WORD}){_CLITIC}",
    r"(?P<token>[A-Za-z]*[A-MO-Za-mo-z])(?i:n't)",
    _WORD,
    rf"(?i:'n'|'n$|'em|'till?|'cause|'[2-9]0s|'\d\d$|[ldj]'|dunkin'|somethin'|ol'|(?P<token>y'){_LETTER})",
    rf"[A-HJ-XZn]'{_LETTER}{{2,}}",
    rf"{_LETTER}+[aeiouyAEIOUY]'[aeiouA-Z]{_LETTER}*",
    r"(?i:cont'd\.?|nor'easter|c'mon|e'er|s'mores|ev'ry|li'l|nat'l|cap'n|c'est|o'o)",
    rf"(?i:https?://{_URL_TAIL})",
    rf"(?i:(?:www\.(?:[\w-]+\.)+[a-z]{{2,4}}|(?:[a-z]+\.)+(?:com|net|org|edu))(?:/{_URL_TAIL})?)",
    r"""[A-Za-z0-9][^"<>|(){}]*@(?:[^"<>|(){}.]+\.)*[^"<>|(){}\[\].,;:]+""",
    rf"@[A-Za-z_][A-Za-z_0-9]*|#{_WORD}",
    rf"(?P<token>{_CLITIC}|(?i:n't))(?:[^A-Za-z]|$)",
    r"\d{1,2}[-/]\d{1,2}[-/]\d{2,4}",
    r"[-+]?(?:\d*(?:[.:,]\d+)+|\d+)",
    r"(?:\d{1,4}-)?\d{1,4}/\d{1,4}",
    r"(?i:-[lr][rcs]b-|pro-|anti-|c\+\+|[cf]#)",
    rf"{_SLASHED_PART}(?:/{_SLASHED_PART}){{1,2}}",
    r"[A-Z]*\$",
    rf"(?:(?i:{'|'.join(map(regex.escape, _ABBREVIATIONS))})|{_CAPITALIZED_ABBREVIATIONS})\.",
    rf"{_ACRONYM}\.|[A-Za-z]\.",
    rf"(?P<token>(?:{_WORD}|{_COMPOUND})\.)[,;:]",
    _HYPHENATED,
    _COMPOUND,
    r"[A-Z]+(?:[+&][A-Z]+)+",
    rf"{_ALNUM}+(?:\.{_ALNUM}+)*\.(?i:bmp|docx?|gif|html?|jpe?g|mp3|pdf|png|txt|zip)(?=$|[.?!,])",
    r"&#\d+;",
    r"[<>]?[:;=][-o*']?[()DPdpO\\{@|\[\]](?![A-Za-z])",
    r"[?!]+|\.{3,}|-+|\*+|_+|#+|@+|<<|>>|''|``",
    r".",
)

_CHARACTER_NORMALIZATION = str.maketrans(
    {"’": "'", "‘": "`", "\x92": "'", "\x91": "`", "\xad": None, "\u200b": " ", "\ufeff": " "}
    | {"\u200c": " "}
    | dict.fromkeys("“”«»„\x93\x94", '"')
    | dict.fromkeys("–—―\x96\x97", " -- ")
    | {"…": " ... ", "‹": "`", "›": " ' "}
    | {chr(code): " " for code in (*range(32), 127)}
)
_ENTITIES = {
    "&amp;": "&",
    "&quot;": '"',
    "&apos;": "'",
    "&lt;": " < ",
    "&gt;": " > ",
    "&nbsp;": " ",
}
_BRACKETS = {"(": "-lrb-", ")": "-rrb-", "[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"}
_TOKEN_REPLACEMENTS = _BRACKETS | {
    "£": "#",
    "€": "$",
    "¢": "cents",
    "½": "1/2",
    "¼": "1/4",
    "¾": "3/4",
}
# Punctuation, and characters that coco-caption's lexer drops: emoji and newer currency symbols.
_DROPPED_TOKEN = regex.compile(r"""[.?!,:;"₡-₿\ufe0f\u200d🀀-🫿]|'{1,2}|`{1,2}|-{1,4}|\.{3,}""")
_MAX_MATCH_LENGTH = 256  # several rules scan to the chunk's end, in quadratic time

# A period stays attached to an initial unless a sentence follows, and to `No.` before a number.
_SENTENCE_AFTER_INITIAL = regex.compile(
    r"(?<=(?<![\w.])[A-Za-z])\.(?=\s*$|\s+(?:A|An|The|This|That|These|There|He|She|It|They|We|You"
    r"|In|At|As|If|But|Here|Her|One|Some|Many|When|While|What|After|However)\s)"
)
_BEFORE_NUMBER = regex.compile(r"(?i)\b(?:nos?|figs?|ca|art|prop|pp|op)\.(?= ?\d)")
_SPLIT_CLITIC = regex.compile(r"(?<=(?:^| )[a-z]+) (?=(?:'[smd]|'re|'ve|'ll|(?<!n )n't)(?: |$))")
_PERIOD_PLACEHOLDER = "\ue000"


def tokenize_treebank(text: str) -> list[str]:
    """Tokenize `text` as coco-caption does: lowercased, without punctuation."""
    if "." in text[:-1] or (text[-1:] == "." and not text[-3:-1].isalpha() and text[-2:-1] != " "):
        text = _SENTENCE_AFTER_INITIAL.sub(" .", text)
        text = _BEFORE_NUMBER.sub(lambda match: f"{match[0][:-1]}{_PERIOD_PLACEHOLDER} ", text)
    return list(chain.from_iterable(map(_tokenize_chunk, text.split())))


def join_tokens(tokens: list[str]) -> str:
    """Join `tokens` into readable text that tokenizes to the same tokens."""
    brackets = {name: bracket for bracket, name in _BRACKETS.items()}
    return _SPLIT_CLITIC.sub("", " ".join(brackets.get(token, token) for token in tokens))


@lru_cache(maxsize=2**18)
def _tokenize_chunk(chunk: str) -> tuple[str, ...]:
    if chunk.endswith(_PERIOD_PLACEHOLDER):
        *leading_tokens, last = _tokenize_chunk(chunk[:-1]) or ("",)
        return (*leading_tokens, f"{last}.")
    # Fast path: most chunks are a plain word, optionally followed by a comma or a period.
    word = chunk.removesuffix("," if chunk.endswith(",") else ".").lower()
    if word.isalpha() and len(word) > 1 and word not in _SPECIAL_WORDS:
        return (word,)
    for entity, character in _ENTITIES.items():
        chunk = chunk.replace(entity, character)
    tokens = []
    for part in chunk.translate(_CHARACTER_NORMALIZATION).split():
        while part:
            match = max(
                filter(None, (rule.match(part, 0, _MAX_MATCH_LENGTH) for rule in _compile_rules())),
                key=lambda match: match.end(),
            )
            token = match.groupdict().get("token") or match[0]
            part = part[len(token) :]
            if not _DROPPED_TOKEN.fullmatch(token := _TOKEN_REPLACEMENTS.get(token, token)):
                tokens.append(token.lower().replace("(", "-lrb-").replace(")", "-rrb-"))
    return tuple(tokens)


@cache
def _compile_rules() -> list[regex.Pattern[str]]:
    return [regex.compile(rule) for rule in _RULES]

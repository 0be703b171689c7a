"""The scan of UTF-8 text behind `tokenize_column`, compiled by Numba.

It drops tags and cuts at white space. A piece of plain ASCII is cut further, into lower-case runs of
letters and digits. Any other piece is kept whole, for Python to look at. Equal entries get one number.
"""

import numpy as np
from numpy import ndarray as Array
from numpy import uint64 as u64

from dist_rec.kernels.compiled import njit

_SPACE, _LETTER, _DIGIT, _MARK, _OPENING, _ODD = range(6)
_CLASSES = np.full(256, _MARK, np.uint8)
_CLASSES[list(b" \t\n\r\v\f")] = _SPACE
_CLASSES[[*range(65, 91), *range(97, 123)]] = _LETTER
_CLASSES[48:58] = _DIGIT
_CLASSES[ord("<")] = _OPENING
_CLASSES[[ord("&"), *range(128, 256)]] = _ODD
_CASES = np.array([range(256), list(bytes(range(256)).lower())], np.uint8)  # as it is, and lower
_WORD_BYTES = _CASES[1] * np.isin(_CLASSES, (_LETTER, _DIGIT))  # lower case, and 0 for any other
_HASHED = u64(1 << 63)  # set in every key but those that are a short word's own bytes
_SPREAD = u64(0x9E3779B97F4A7C15)


@njit(cache=True)
def _tag_end(text: Array, at: int, stop: int) -> int:
    """Just past the tag that opens at `at`, or 0 if none does."""
    at += 2 if at + 1 < stop and text[at + 1] == 47 else 1
    if at >= stop or _CLASSES[text[at]] != _LETTER:
        return 0
    while at < stop and text[at] != 60 and text[at] != 62:
        at += 1
    return at + 1 if at < stop and text[at] == 62 else 0


@njit(nogil=True, cache=True)
def scan(text: Array, offsets: Array, most: int) -> tuple[Array, Array, Array, Array]:
    """The texts' entry numbers and their offsets, then the entries' bytes and their offsets.

    `most` is a power of two. With that many distinct entries, the last array is empty.
    """
    tokens, ends = np.empty(len(text) + 1, np.int32), np.zeros(len(offsets), np.int64)
    letters, starts = np.empty(len(text), np.uint8), np.zeros(most + 1, np.int64)
    slots = np.zeros((2 * most, 2), np.uint64)  # a key, and its entry's number plus 1
    count = entries = 0
    for row in range(len(offsets) - 1):
        at, stop = offsets[row], offsets[row + 1]
        while at < stop:
            last, key = at, u64(0)  # most pieces are one word, which is then read only once
            while last < stop and _WORD_BYTES[text[u64(last)]]:
                key = (key << u64(8)) | u64(_WORD_BYTES[text[u64(last)]])
                last += 1
            if 0 < last - at <= 8 and last < stop and text[u64(last)] == 32:
                # Most are short and known, and stand before a space.
                first = ((key * _SPREAD) >> u64(32)) & u64(2 * most - 1)
                if slots[first, 0] == key:
                    tokens[u64(count)] = slots[first, 1] - u64(1)
                    count, at = count + 1, last + 1
                    continue
            end, odd, after = last, False, 0
            while end < stop:
                kind = _CLASSES[text[u64(end)]]
                if kind == _OPENING:
                    after = _tag_end(text, end, stop)
                if kind == _SPACE or after:
                    break
                odd |= kind == _ODD
                end += 1
            while at < end:
                last = end if odd else last
                while last < end and _WORD_BYTES[text[u64(last)]]:
                    key = (key << u64(8)) | u64(_WORD_BYTES[text[u64(last)]])
                    last += 1
                size, case = last - at, 0 if odd else 1
                if odd or size > 8:
                    for place in range(at, last):
                        key = (key ^ u64(_CASES[case, text[place]])) * u64(0x100000001B3)
                    key |= _HASHED
                # This is written out here: a function would cost more in reference counts than it does.
                slot = np.int64((key * _SPREAD) >> u64(32)) & (2 * most - 1)
                while size:
                    number, same = np.int64(slots[slot, 1]) - 1, slots[slot, 0] == key
                    if number < 0:
                        number, entries, same = np.int64(entries), entries + 1, True
                        if entries == most:
                            return tokens, ends, letters, starts[:0]
                        slots[slot, 0], slots[slot, 1], starts[entries] = key, entries, starts[number] + size
                        for place in range(size):
                            letters[starts[number] + place] = _CASES[case, text[at + place]]
                    elif same and key & _HASHED:
                        same = starts[number + 1] - starts[number] == size
                        for place in range(size if same else 0):
                            same &= letters[starts[number] + place] == _CASES[case, text[at + place]]
                    if same:
                        tokens[count], count = number, count + 1
                        break
                    slot = (slot + 1) & (2 * most - 1)
                at = last = last + 1
                key = u64(0)
            at = after if after else end + 1
        ends[row + 1] = count
    return tokens[:count], ends, letters[: starts[entries]], starts[: entries + 1]

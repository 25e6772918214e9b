"""Makes the JIT's object files fit for a linker, without changing what they compute.

The JIT loads each address as a 64-bit constant, which a position-independent program cannot have in code.
And every object has the same names, so that two could not be linked together.
"""

import struct

import numpy as np

from torchkiln._errors import Code, TorchKilnError

_SECTION = np.dtype(
    {
        "names": ["name", "type", "flags", "address", "offset", "size", "link", "info", "align", "item"],
        "formats": ["<u4", "<u4", "<u8", "<u8", "<u8", "<u8", "<u4", "<u4", "<u8", "<u8"],
    }
)
_SYMBOL = np.dtype([("name", "<u4"), ("info", "u1"), ("visibility", "u1"), ("section", "<u2"), ("", "V16")])
_RELOCATION = np.dtype([("offset", "<u8"), ("type", "<u4"), ("symbol", "<u4"), ("addend", "<i8")])
_SECTION_TABLE = struct.Struct("<40xQ12xHH")  # its offset, its length, and which section holds their names
_SHT_SYMTAB, _SHT_RELA = 2, 4
_SHF_WRITE, _SHF_EXECINSTR, _SHF_MERGE = 0x1, 0x4, 0x10
_STV_HIDDEN = 2
_R_X86_64_64, _R_X86_64_PC32, _R_X86_64_GOTPCREL = 1, 2, 9
_REX_W, _MOVABS, _LEA, _MOV, _RIP_RELATIVE, _NOP = 0x48, 0xB8, 0x8D, 0x8B, 0b101, b"\x0f\x1f\x00"


def linkable(code: bytes, prefix: str) -> bytes:
    """The same code, position-independent, with `prefix` before each name that it defines."""
    image = bytearray(code)
    table_offset, count, name_section = _SECTION_TABLE.unpack_from(image)
    sections = np.frombuffer(image, _SECTION, count, table_offset)

    def entries(section: np.void, kind: np.dtype[np.void]) -> np.ndarray:
        return np.frombuffer(image, kind, int(section["size"]) // kind.itemsize, int(section["offset"]))

    # LLVM keeps the names of sections and of symbols in one table. A longer one goes at the end of the file.
    strings = sections[name_section]
    names = image[strings["offset"] : strings["offset"] + strings["size"]]

    def rename(entry: np.void, name: bytes | bytearray) -> None:
        entry["name"] = len(names)
        names.extend(name + b"\0")

    (symbols,) = (entries(section, _SYMBOL) for section in sections if section["type"] == _SHT_SYMTAB)
    for symbol in symbols:
        if symbol["section"] and symbol["info"] >> 4:  # defined, and not local
            rename(symbol, prefix.encode() + names[symbol["name"] : names.index(0, symbol["name"])])
            symbol["visibility"] = _STV_HIDDEN
    # A linker would merge constants by the address that is named, which below becomes 4 bytes too low.
    sections["flags"] &= ~np.uint64(_SHF_MERGE)
    for table in sections[sections["type"] == _SHT_RELA]:
        section = sections[table["info"]]
        absolute = [each for each in entries(table, _RELOCATION) if each["type"] == _R_X86_64_64]
        if section["flags"] & _SHF_EXECINSTR:
            for each in absolute:
                _make_relative(image, int(section["offset"]), each, bool(symbols[each["symbol"]]["section"]))
        elif absolute and not section["flags"] & _SHF_WRITE:
            section["flags"] |= _SHF_WRITE
            rename(section, b".data.rel.ro")
    strings["offset"], strings["size"] = len(image), len(names)
    return bytes(image + names)


def _make_relative(image: bytearray, section_offset: int, relocation: np.void, is_defined: bool) -> None:
    """Turn `movabs $symbol, %r` into `lea symbol(%rip), %r`, or a load from the GOT, and pad it to length."""
    start = section_offset + int(relocation["offset"]) - 2
    rex, opcode = image[start : start + 2]
    if rex & ~1 != _REX_W or opcode & ~7 != _MOVABS or (relocation["addend"] and not is_defined):
        raise TorchKilnError(
            f"The code takes an address in an unknown way: {rex:x} {opcode:x}.", code=Code.INTERNAL_ERROR
        )
    head = _REX_W | (rex & 1) << 2, _LEA if is_defined else _MOV, (opcode & 7) << 3 | _RIP_RELATIVE
    image[start : start + 10] = bytes(head) + bytes(4) + _NOP
    relocation["offset"] += 1
    relocation["addend"] -= 4
    relocation["type"] = _R_X86_64_PC32 if is_defined else _R_X86_64_GOTPCREL

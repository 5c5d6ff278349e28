"""A command line whose flags can be read and changed."""

from typing import NamedTuple


class FlagUse(NamedTuple):
    span: slice
    """The arguments that it takes up."""
    value: str


class Command(list[str]):
    """Each method takes all the spellings of one flag, such as `"-c", "--config"`, and writes the first."""

    def has(self, *spellings: str) -> bool:
        switches = self[1 : self._end]
        return any(spelling in switches for spelling in spellings) or bool(self._uses(spellings))

    def keeping(self, *flags: str) -> list[str]:
        """The program with only these flags, each of which takes a value."""
        return [self[0], *(argument for use in self._uses(flags) for argument in self[use.span])]

    def values(self, *spellings: str) -> list[str]:
        return [use.value for use in self._uses(spellings)]

    def value(self, *spellings: str) -> str | None:
        """The last use counts."""
        return next(reversed(self.values(*spellings)), None)

    def add(self, *spellings: str, value: str) -> None:
        """The value goes after the user's last use of the flag, since that use may belong to a subcommand."""
        uses = self._uses(spellings)
        at = uses[-1].span.stop if uses else 1
        self[at:at] = [spellings[0], value]

    def add_first(self, *spellings: str, value: str, before: str) -> None:
        """The value goes in front of every value that begins with `before`."""
        rivals = [use for use in self._uses(spellings) if use.value.startswith(before)]
        if rivals:
            at = rivals[0].span.start
            self[at:at] = [spellings[0], value]
        else:
            self.add(*spellings, value=value)

    def replace(self, *spellings: str, value: str, key: str = "") -> None:
        """With a key, the flag is written as `--flag key=value`, and the uses with other keys stay."""
        start = f"{key}=" if key else ""
        replaced = [use for use in self._uses(spellings) if use.value.startswith(start)]
        self.add(*spellings, value=start + value)
        for use in reversed(replaced):
            del self[use.span]

    @property
    def _end(self) -> int:
        return self.index("--") if "--" in self else len(self)

    def _uses(self, spellings: tuple[str, ...]) -> list[FlagUse]:
        uses = []
        for at, argument in enumerate(self[: self._end]):
            flag, equals, value = argument.partition("=")
            if flag in spellings and equals:
                uses.append(FlagUse(slice(at, at + 1), value))
            elif flag in spellings and at + 1 < len(self):
                uses.append(FlagUse(slice(at, at + 2), self[at + 1]))
            elif argument[:2] in spellings and argument[2:]:
                uses.append(FlagUse(slice(at, at + 1), argument[2:]))
        return uses

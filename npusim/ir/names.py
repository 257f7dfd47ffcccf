"""Making names unique."""


class Names:
    def __init__(self) -> None:
        self._repeats: dict[str, int] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._repeats

    def claim(self, wanted: str) -> str:
        """`wanted` if it is free, or else the next of `wanted.1`, `wanted.2` and so on."""
        name = wanted
        while name in self._repeats:
            self._repeats[wanted] += 1
            name = f"{wanted}.{self._repeats[wanted]}"
        self._repeats[name] = 0
        return name

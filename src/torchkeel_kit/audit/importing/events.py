"""What an import does that decides whether a package works, and under which torch versions."""

from dataclasses import dataclass, field, replace

from ...artifacts.model import Binary

Versions = frozenset[str]
# How a failure is raised: by `import`, by dlopen, or by the package itself.
IMPORT, DLOPEN, OTHER = "ImportError", "OSError", "Exception"


@dataclass(frozen=True)
class Truth:
    """The torch versions under which a condition is known to be true, and to be false."""

    true: Versions = frozenset()
    false: Versions = frozenset()
    # It asks whether torch has some name.
    of_feature: bool = False

    def __invert__(self) -> "Truth":
        return Truth(self.false, self.true, self.of_feature)

    def __and__(self, other: "Truth") -> "Truth":
        of_feature = self.of_feature or other.of_feature
        return Truth(self.true & other.true, self.false | other.false, of_feature)

    def __or__(self, other: "Truth") -> "Truth":
        return ~(~self & ~other)


@dataclass(frozen=True)
class When:
    """The torch versions under which some code may run, and surely runs."""

    may: Versions
    sure: Versions
    # The kinds of failure that a handler around it swallows.
    caught: frozenset[str] = frozenset()
    # The versions under which it is skipped for what torch itself has.
    spared: Versions = frozenset()
    # A test of torch's version leads to it.
    by_version: bool = False
    # A test for one exact CUDA version does.
    by_cuda: bool = False
    # It is one of several ways, or the machine decides whether it runs.
    chosen: bool = False

    def given(self, truth: Truth) -> "When":
        spared = self.spared | (self.may & truth.false if truth.of_feature else frozenset())
        return replace(self, may=self.may - truth.false, sure=self.sure & truth.true, spared=spared)

    @property
    def perhaps(self) -> "When":
        return replace(self, sure=frozenset())

    def within(self, outer: "When") -> "When":
        return When(
            self.may & outer.may,
            self.sure & outer.sure,
            self.caught | outer.caught,
            self.spared | outer.spared,
            self.by_version,
            self.by_cuda,
            self.chosen or outer.chosen,
        )


@dataclass(frozen=True)
class Load:
    when: When
    kind: str
    # Those of the package that it names. None of them may be the one that it is after.
    libraries: tuple[Binary, ...]
    # The strings that went into the path.
    texts: frozenset[str] = frozenset()
    # It loads each of them, and not one.
    each: bool = False
    # The path is made from torch's version.
    by_version: bool = False
    # The path starts in the package's own folder, but its source doesn't say which file it is.
    is_unnamed: bool = False

    @property
    def guarded(self) -> bool:
        return self.kind in self.when.caught


@dataclass(frozen=True)
class Refusal:
    """An exception that no library causes. The reason starts with a verb."""

    when: When
    kind: str
    reason: str


@dataclass(frozen=True)
class Import:
    when: When
    module: str


@dataclass(frozen=True)
class Foreign:
    """An import from another package, which is neither torch nor the standard library."""

    when: When
    module: str
    # In `from module import name`.
    name: str | None


Event = Load | Refusal | Import | Foreign


@dataclass
class Trace:
    """In the order in which they happen. Refusals that are caught are left out."""

    loads: list[Load] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)
    foreign: list[Foreign] = field(default_factory=list)
    # False if some of the source was unreadable, or past the limits.
    complete: bool = True

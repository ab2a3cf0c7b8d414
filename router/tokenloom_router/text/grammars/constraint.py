"""The jobs that the router gives `helper_process.py`, and their results."""

from msgspec import Struct
from msgspec.structs import replace

from tokenloom_router.text.tools.layouts import Layout
from tokenloom_router.text.tools.markers import Marker


class NamedSchema(Struct, frozen=True):
    rule: str  # the Lark rule that it becomes
    text: str
    field: str = "json_schema"
    tool: str = ""  # the tool whose arguments it describes; without one, it describes the answer's text
    lenient: bool = False  # the client did not ask for it to be enforced, so if it cannot be, any object will do

    def relaxed(self) -> "NamedSchema":
        return replace(self, text='{"type": "object"}') if self.lenient else self


class Constraint(Struct, frozen=True, tag=True):
    """What a request asks its answer to follow."""

    field: str
    source: str  # a regex, if the field is `regex`; else Lark or GBNF, which may use the rules of `schemas`
    schemas: tuple[NamedSchema, ...] = ()
    layout: Layout | None = None  # of the calls, for their notation
    markers: tuple[Marker, ...] = ()
    outer: str = ""  # a Lark grammar around it, which calls it `@answer`

    def relaxed(self) -> "Constraint":
        return replace(self, schemas=tuple(each.relaxed() for each in self.schemas))

    @staticmethod
    def of(field: str, text: str) -> "Constraint":
        if field == "json_schema":
            return Constraint(field, "start: answer", (NamedSchema("answer", text),))
        return Constraint(field, text)


class Compiled(Struct, frozen=True):
    grammar: str = ""  # in llguidance's form
    checks: tuple[NamedSchema, ...] = ()  # the schemas that the grammar does not enforce in full
    fault: str = ""  # why there is no grammar
    culprit: int | None = None  # the schema that has this fault


class Check(Struct, frozen=True, tag=True):
    """Its result says what is wrong with the answer, and is empty if nothing is."""

    schema: str
    answer: str

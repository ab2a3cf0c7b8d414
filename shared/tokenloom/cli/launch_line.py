"""Turns a server's command line into its own flags: reads `--config`, and translates vLLM's flags and values."""

import difflib
import json
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field

from tokenloom.cli.vllm_flags import RULES, THE_DEFAULT, Flags, Rule, rule_for
from tokenloom.config.flags import Command, Option, options_of
from tokenloom.config.router import RouterOptions
from tokenloom.documents import read_text
from tokenloom.errors import StartupError

CONFIG, MODEL = "--config", "MODEL"
CONFIG_HELP = "A YAML file of further flags, such as `max-model-len: 4096`. The command line wins over it."
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass
class LaunchLine:
    options: Mapping[str, Option]  # the command's, by flag
    notes: list[str] = field(default_factory=list)  # a line for each flag that changes nothing
    refusals: list[str] = field(default_factory=list)  # told together, so that a line does not fail flag by flag

    @classmethod
    def of(cls, command: Command) -> "LaunchLine":
        return cls({option.flag: option for group in command.groups for option in options_of(group)})

    def translate(self, arguments: Sequence[str]) -> list[str]:
        files = [self._read(values[0]) for flag, values in self._split(arguments, False) if flag == CONFIG and values]
        names = [*(word.partition("=")[0] for word in arguments), *(flag for file in files for flag, _ in file)]
        typed = _undotted(self._split(arguments, names_model="--model" in names))
        flags, spelled = self._translated(typed), [*typed]
        for file in files:
            given = [*typed, *flags]  # by vLLM's names and by ours
            spelled += (stored := _without(given, file))
            flags += _without(given, self._translated(stored))
        if self.refusals:
            raise StartupError(". ".join(self.refusals))
        port = self._lone_port(dict(flags))
        if port == str(RouterOptions.http_port):  # as in `vllm serve --port 8000`, which could not be meant for gRPC
            self.notes.append("--port is gRPC's, and the OpenAI API has that port already; so gRPC keeps its default")
            flags = [(flag, values) for flag, values in flags if flag != "--port"]
        elif port and any(flag in RULES and flag not in self.options for flag, _ in spelled):
            self.notes.append(f"--port is gRPC's; for the OpenAI API on {port}, as in vLLM, write --http-port {port}")
        return [word for flag, values in flags for word in _words(flag, values)]

    def adopt_variables(self, environment: MutableMapping[str, str]) -> None:
        if "--api-key" in self.options and (key := environment.get("VLLM_API_KEY")):
            environment.setdefault("TOKENLOOM_API_KEY", key)

    def _split(self, arguments: Sequence[str], names_model: bool) -> Flags:
        """A word that is no flag's value is a model. `names_model` is whether --model or a file gives one."""
        flags: Flags = []
        room = 0.0  # for values of the last flag
        for word in arguments:
            if word.startswith("-") and not word[1:2].isdecimal() and len(word) > 1:
                flag, equals, value = word.partition("=")
                flag = spelled if self._knows(spelled := flag.replace("_", "-")) else flag
                has_model = names_model or any(name == MODEL for name, _ in flags)
                room = 0 if equals else self._most_values(flag, has_model)
                flags.append((flag, [value] if equals else []))
            elif room:
                flags[-1][1].append(word)
                room -= 1
            else:
                flags.append((MODEL, [word]))
        return flags

    def _knows(self, flag: str) -> bool:
        return bool(rule_for(flag)) or flag.replace("--no-", "--") in self.options

    def _most_values(self, flag: str, has_model: bool) -> float:
        """Before the model, a list takes one value, or it would swallow the model."""
        if rule := rule_for(flag):
            is_list, is_switch = rule.takes == "several", not rule.takes
        elif option := self.options.get(flag.replace("--no-", "--")):
            is_list, is_switch = isinstance(option.default, tuple) and MODEL not in self.options, _is_switch(option)
        else:
            is_list, is_switch = False, flag in ("-h", "--help")
        return 0 if is_switch else float("inf") if is_list and (has_model or MODEL not in self.options) else 1

    def _translated(self, flags: Flags) -> Flags:
        return [each for flag, values in flags for each in self._apply(flag, values, rule_for(flag))]

    def _apply(self, flag: str, values: list[str], rule: Rule | None) -> Flags:
        if not rule or (rule.takes and not values):  # the parser says what is wrong
            return [(flag, values)]
        changes_nothing = bool(values) and rule.values.get(values[0], "") is None
        if rule.refused and not changes_nothing:
            self.refusals.append(f"{flag} is vLLM's, and is not available: {rule.remark}")
            return []
        if changes_nothing or not rule.ours:
            reason = THE_DEFAULT if rule.refused else rule.remark
            self.notes.append(f"{' '.join((flag, *values))} is not needed: {reason}")
            return []
        if not rule.convert:
            return [(rule.ours, [rule.values.get(value) or value for value in values])]
        try:
            return rule.convert(values)
        except (ValueError, KeyError, TypeError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
            raise StartupError(f"{flag} is {' '.join(values)!r}: {reason}") from None

    def _read(self, file: str) -> Flags:
        import yaml

        if not (text := read_text(file, CONFIG)).strip():
            raise StartupError(f"{CONFIG} is {file!r}, which is empty")
        try:
            # Every value stays text, so that the revision 0123456 is no number, and `speculate: off` is no switch.
            content = yaml.load(text, yaml.BaseLoader) or {}
        except yaml.YAMLError as error:
            raise StartupError(f"{file} is not valid YAML: {' '.join(str(error).split())}") from None
        if not isinstance(content, dict):
            raise StartupError(f"{file} must have a line for each flag, such as `max-model-len: 4096`")
        return [each for key, value in content.items() for each in self._stored(key, value, file)]

    def _stored(self, key: str, value: object, file: str) -> Iterator[tuple[str, list[str]]]:
        flag = "--" + key.lstrip("-").replace("_", "-")
        if not self._knows(flag):
            raise StartupError(f"{file} has {key}, which is no option{self.hint(flag)}")
        items = [json.dumps(each) if isinstance(each, dict) else str(each) for each in _as_list(value)]
        option = self.options.get(RULES[flag].ours if flag in RULES else flag)
        if not items and option and option.protects:  # as when a template's variable was not set
            raise StartupError(
                f"{key} in {file} is empty; give it a value, or remove it to run without that protection"
            )
        if self._most_values(flag, has_model=True):
            yield from [(flag, items)] if flag in RULES and items else ((flag, [item]) for item in items)
        elif (is_on := _TRUTH.get(str(value).lower())) is None:
            raise StartupError(f"{key} in {file} is {value!r}; it must be true or false")
        elif is_on or self._knows(flag := flag.replace("--", "--no-", 1)):
            yield flag, []

    def hint(self, flag: str) -> str:
        known = [*self.options, *(name for name, rule in RULES.items() if rule.ours in self.options)]
        nearest = difflib.get_close_matches(flag.partition("=")[0], known, 1, cutoff=0.7)
        return f" (did you mean {nearest[0]}?)" if nearest else ""

    def _lone_port(self, flags: Mapping[str, list[str]]) -> str:
        """A router's `--port`, if no `--http-port` shows that the user knows of both."""
        is_router = "--api-key" in self.options
        return "".join(flags.get("--port", ())) if is_router and "--http-port" not in flags else ""


def _undotted(flags: Flags) -> Flags:
    """In vLLM, `--limit-mm-per-prompt.image 2` sets one key of that flag's JSON object."""
    plain: Flags = []
    objects: dict[str, dict[str, str]] = {}
    for flag, values in flags:
        name, _, key = flag.partition(".")
        if key and values and (name := name.replace("_", "-")) in RULES:
            objects.setdefault(name, {})[key] = values[0]
        else:
            plain.append((flag, values))
    return [*plain, *((name, [json.dumps(keys)]) for name, keys in objects.items())]


def _without(given: Flags, flags: Flags) -> Flags:
    names = {flag.replace("--no-", "--") for flag, _ in given}
    return [(flag, values) for flag, values in flags if flag.replace("--no-", "--") not in names]


def _is_switch(option: Option) -> bool:
    return isinstance(option.default, bool)


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [] if value in ("", "null", "~") else [value]


def _words(flag: str, values: Sequence[str]) -> list[str]:
    if flag == MODEL:
        return list(values)
    return [f"{flag}={values[0]}"] if len(values) == 1 else [flag, *values]

"""The Modelfile that Ollama needs beside a GGUF file, because it runs Go's templates and not the file's Jinja.

Nothing here parses Jinja. It renders small conversations, and copies the text that stands before the first message,
between two messages, and around a call of a tool.
"""

import json
import logging
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from lmtrain.errors import UserError
from lmtrain.files.writing import write_text
from lmtrain.text.chat import probes
from lmtrain.text.chat.conversations import Conversation
from lmtrain.text.chat.messages import Message, as_json
from lmtrain.text.chat.probes import ANSWER, KEY, NAME, QUESTION, RESULT, SYSTEM, VALUE, said
from lmtrain.text.chat.template import ChatTemplate
from lmtrain.text.model_tokenizer import ModelTokenizer
from lmtrain.text.tokenizer import TextTokenizer

log = logging.getLogger(__name__)

_NEXT = "Qnext"
_END = "{{- end }}"
_ARGUMENTS = as_json({KEY: VALUE})
_TOOLS = [probes.tool(NAME), probes.tool(_NEXT)]
# For each kind of message, a conversation that ends with one, and the last words of that.
_ENDING_WITH = {
    "user": ([probes.QUESTION_MESSAGE], QUESTION),
    "assistant": ([probes.QUESTION_MESSAGE, said("assistant", ANSWER)], ANSWER),
    "call": ([probes.QUESTION_MESSAGE, probes.call(VALUE)], _ARGUMENTS),
    "tool": ([probes.QUESTION_MESSAGE, probes.call(VALUE), probes.RESULT_MESSAGE], RESULT),
}
_PLAIN_STEPS = ("user assistant", "assistant user", "user prompt")
_TOOL_STEPS = ("call tool", "tool assistant", "tool prompt")
_RARE_STEPS = ("user user", "call user", "tool user", "tool tool")  # which a template may refuse

# Ollama writes JSON without spaces, and a model has learnt it with one after each comma and colon. It also sorts
# a tool's parameters by name, which can make a small model skip one. So the required ones go first, in their own order.
_JSON_WRITERS = r"""{{- define "spaced" }}
  {{- $json := . }}{{ $from := 0 }}{{ $quoted := false }}{{ $escaped := false }}{{ $gap := false }}
  {{- range $at := len $json }}
    {{- if $gap }}{{ slice $json $from $at }} {{ $from = $at }}{{ end }}
    {{- $byte := index $json $at }}
    {{- if and (eq $byte '"') (not $escaped) }}{{ $quoted = not $quoted }}{{ end }}
    {{- $escaped = and (eq $byte '\\') (not $escaped) }}
    {{- $gap = and (eq $byte ',' ':') (not $quoted) }}
  {{- end }}{{ slice $json $from }}
{{- end }}
{{- define "properties" }}
  {{- $all := . }}{{ $comma := "" }}
  {{- range .Required }}
    {{- $comma }}{{ $comma = ", " }}{{ json . }}: {{ template "spaced" json (index $all.Properties .) }}
  {{- end }}
  {{- range $name, $property := .Properties }}
    {{- $optional := true }}{{ range $all.Required }}{{ if eq . $name }}{{ $optional = false }}{{ end }}{{ end }}
    {{- if $optional }}{{ $comma }}{{ $comma = ", " }}{{ json $name }}: {{ template "spaced" json $property }}{{ end }}
  {{- end }}
{{- end }}
{{- define "tool" }}{"type": "function", "function": {"name": {{ json .Name }}, "description": {{ json .Description }}
  {{- with .Parameters }}, "parameters": {"type": "object", "properties": { {{- template "properties" . }}}
    {{- with .Required }}, "required": {{ template "spaced" json . }}{{ end }}
    {{- with .Defs }}, "$defs": {{ template "spaced" json . }}{{ end }}
  {{- end }}}}}
{{- end }}"""


def path_beside(gguf_file: Path) -> Path:
    return gguf_file.with_suffix(".Modelfile")


def write(gguf_file: Path, tokenizer: TextTokenizer, start: list[int], temperature: float) -> None:
    """`start` holds the tokens that the GGUF file puts before every prompt. `temperature` is that of a chat."""
    path = path_beside(gguf_file)
    lines = [f'FROM "./{gguf_file.name}"']
    if isinstance(tokenizer, ModelTokenizer) and tokenizer.template_source:
        try:
            lines += [*_chat_lines(tokenizer, start), f"PARAMETER temperature {temperature}"]
        except UserError as error:
            path.unlink(missing_ok=True)
            log.warning(f"{error} So there is no Modelfile for Ollama. llama.cpp runs the template itself.")
            return
    lines.append("PARAMETER repeat_penalty 1")  # Ollama's own default would change the model's answers.
    write_text(path, "\n".join(lines) + "\n")
    log.info(f"For Ollama: ollama create NAME -f {path}")


def _chat_lines(tokenizer: ModelTokenizer, start: list[int]) -> list[str]:
    translation = _Translation(tokenizer.template, "".join(str(tokenizer.name_of(token)) for token in start))
    try:
        source = translation.source(has_tools=True)
    except UserError:
        source = translation.source(has_tools=False)
        if tokenizer.template.shows(probes.TOOLS):
            log.warning("This chat template writes tools in a way that Ollama cannot, so there the model takes none.")
    if '"""' in source:
        raise UserError("The chat template has three quotation marks in a row.")
    lines = [f'TEMPLATE """{source}"""']
    system = translation.default_system()
    if system and '"""' not in system:  # The template has it too.
        lines.append(f'SYSTEM """{system}"""')
    ends = (tokenizer.name_of(end) for end in dict.fromkeys([*tokenizer.template.ends, *tokenizer.ends]))
    return lines + [f'PARAMETER stop "{end}"' for end in ends if end and end.isprintable()]


class _Translation:
    """From a Jinja template to one in Go. `start` is the text that Ollama puts before each prompt by itself."""

    def __init__(self, template: ChatTemplate, start: str) -> None:
        self._template = template
        self._start = start

    def default_system(self) -> str:
        """Return the system message that the template puts in a conversation that has none."""
        with suppress(UserError):
            before, after = _cut(self._head(has_system=True, has_tools=False), SYSTEM)
            plain = self._head(has_system=False, has_tools=False)
            if plain.startswith(before) and plain[len(before) :].endswith(after):
                return plain.removeprefix(before).removesuffix(after)
        return ""

    def source(self, has_tools: bool) -> str:
        steps = {step: self._step(step) for step in _PLAIN_STEPS + (_TOOL_STEPS if has_tools else ())}
        for step in _RARE_STEPS:
            with suppress(UserError):
                if has_tools or step == "user user":
                    steps[step] = self._step(step)
        prompts = {step: steps.pop(step) for step in list(steps) if step.endswith("prompt")}

        heads = self._heads(has_tools=False)
        if has_tools:
            heads = [
                "{{- if .Tools }}",
                *_indented(self._heads(has_tools=True)),
                "{{- else }}",
                *_indented(heads),
                _END,
            ]
        message = [
            '{{- $step := print $last " " .Role }}{{ $last = .Role }}',
            *_choice(steps),
            "{{- $text := .Content }}{{ $text }}",
            *(self._calls(steps["user assistant"]) if has_tools else []),
        ]
        lines = [
            *([_JSON_WRITERS] if has_tools else []),
            *heads,
            '{{- $last := "" }}',
            '{{- range .Messages }}{{ if ne .Role "system" }}',
            *_indented(message),
            "{{- end }}{{ end }}",
            '{{- $step := print $last " prompt" }}',
            *_choice(prompts),
        ]
        return "\n".join(lines)

    def _prompt(self, messages: list[Message], tools: list[Message] | None = None) -> str:
        return self._template.prompt(Conversation(messages, tools), "a probe")

    def _head(self, has_system: bool, has_tools: bool) -> str:
        """Return all that stands before the first question. It must not depend on what follows."""
        system = [said("system", SYSTEM)] if has_system else []
        short, long = (
            self._prompt(system + messages, _TOOLS if has_tools else None).partition(QUESTION)[0]
            for messages in ([probes.QUESTION_MESSAGE], [*_ENDING_WITH["assistant"][0], said("user", _NEXT)])
        )
        if short != long:
            raise UserError("The chat template moves its opening as a conversation grows.")
        return short.removeprefix(self._start)

    def _heads(self, has_tools: bool) -> list[str]:
        plain = self._head(has_system=False, has_tools=has_tools)
        is_shown = self._template.shows(probes.SYSTEM_MESSAGES)
        with_system = self._head(has_system=True, has_tools=has_tools) if is_shown else f"{plain}{SYSTEM}\n\n"
        return [
            '{{- if eq .System "" ' + _quoted(self.default_system()) + " }}" + _filled(plain, has_tools),
            "{{- else }}" + _filled(with_system, has_tools),
            _END,
        ]

    def _step(self, step: str) -> str:
        """Return the text between two kinds of message, or between one and the model's answer."""
        kind, next_kind = step.split()
        messages, last_words = _ENDING_WITH[kind]
        if next_kind == "prompt":
            return _literal(_cut(self._prompt(messages), last_words)[1])
        following = [said(next_kind, _NEXT)]
        if next_kind == "assistant":
            following.append(said("user", "Qagain"))
        return _literal(_cut(self._prompt(messages + following), last_words, _NEXT)[1])

    def _calls(self, before_answer: str) -> list[str]:
        def pieces(call: Message, *words: str) -> list[str]:
            prompt = self._prompt([probes.QUESTION_MESSAGE, call, probes.RESULT_MESSAGE])
            return [_literal(piece) for piece in _cut(prompt, *words)[1:-1]]

        opening, middle = pieces(probes.call(VALUE), QUESTION, NAME, _ARGUMENTS)
        if not opening.startswith(before_answer):
            raise UserError("The chat template opens a call otherwise than an answer.")
        opening = opening.removeprefix(before_answer)
        after_text, between = "", "\n"
        with suppress(UserError):
            after_text = pieces(probes.call(VALUE, content=ANSWER), ANSWER, NAME)[0].removesuffix(opening)
        with suppress(UserError):
            (between,) = pieces(probes.call(VALUE, _NEXT), _ARGUMENTS, NAME)
        # Ollama finds calls in an answer by the bare text that follows the first `if .ToolCalls`.
        tag, brace, rest = opening.partition("{")
        return [
            "{{- range $at, $_ := .ToolCalls }}{{ if and $text (not $at) }}" + _text(after_text) + "{{ end }}{{ end }}",
            "{{- if .ToolCalls }}" + tag + '{{ $last = "call" }}' + _text(brace + rest),
            "  {{- range $at, $_ := .ToolCalls }}{{ if $at }}" + _text(between) + "{{ end }}",
            "    {{- .Function.Name }}" + _text(middle) + '{{ template "spaced" json .Function.Arguments }}',
            "  {{- end }}",
            _END,
        ]


def _cut(text: str, *words: str) -> list[str]:
    """Return the text before, between and after the words, which must come in this order."""
    pieces = []
    for word in words:
        piece, found, text = text.partition(word)
        if not found:
            raise UserError("The chat template leaves out or respells a part of a message.")
        pieces.append(piece)
    return [*pieces, text]


def _literal(text: str) -> str:
    """Return a text that is the same in every conversation."""
    if any(word in text for word in (SYSTEM, QUESTION, ANSWER, RESULT, NAME, KEY, _NEXT)):
        raise UserError("The chat template repeats a part of a message.")
    return text


def _filled(head: str, has_tools: bool) -> str:
    """Return the Go for a head, with the user's own system message and tools in place of the probe's."""
    if has_tools:
        first, second = (r"\s*".join(map(re.escape, re.findall(r'"[^"]*"|\S', as_json(tool)))) for tool in _TOOLS)
        listed = re.search(f"{first}(.*?){second}", head, re.DOTALL)
        if not listed:
            raise UserError("The chat template does not list tools in JSON.")
        each = "{{ if $at }}" + _text(listed[1]) + '{{ end }}{{ template "tool" .Function }}'
        before, after = _filled(head[: listed.start()], False), _filled(head[listed.end() :], False)
        return before + "{{ range $at, $_ := .Tools }}" + each + "{{ end }}" + after
    return "{{ .System }}".join(_text(_literal(piece)) for piece in head.split(SYSTEM))


def _choice(steps: dict[str, str]) -> list[str]:
    alike = defaultdict(list)
    for step, text in steps.items():
        alike[text].append(_quoted(step))
    return ["{{- if eq $step " + " ".join(names) + " }}" + _text(text) + "{{ end }}" for text, names in alike.items()]


def _indented(lines: list[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _text(text: str) -> str:
    """In a string, no character of it can be taken for an action, or be trimmed."""
    return "{{ " + _quoted(text) + " }}" if text else ""


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)

"""Which template a fine-tune learns: the one that is named, or the model's own, made to show all that the data has."""

import re
from collections.abc import Collection, Iterator
from copy import deepcopy
from pathlib import Path

from tokenizers import Tokenizer

from lmtrain.core.byte_level import read_definition
from lmtrain.core.stored import BEST_MODEL
from lmtrain.errors import UserError
from lmtrain.files.paths import user_path
from lmtrain.files.writing import read_json
from lmtrain.text.chat import probes
from lmtrain.text.model_tokenizer import ModelTokenizer, default_template
from lmtrain.text.tokenizer import TextTokenizer

TURN_START, TURN_END = "<|im_start|>", "<|im_end|>"
CHATML = (
    "{% for message in messages %}{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# This goes before another template, and leaves it only plain turns to write, so the model keeps the markers that it
# knows. Tools, calls and results get the tags of Qwen and Hermes, which other programs can parse.
_AS_PLAIN_TURNS = r"""{%- set plain = namespace(turns=[], text='', role='', rest=messages) %}
{%- if tools %}
  {%- if messages[0].role in ['system', 'developer'] %}
    {%- set plain.text = messages[0].content + '\n\n' %}
    {%- set plain.rest = messages[1:] %}
  {%- endif %}
  {%- set plain.text = plain.text + 'You can call these tools:\n<tools>\n' %}
  {%- for tool in tools %}
    {%- set plain.text = plain.text + (tool | tojson) + '\n' %}
  {%- endfor %}
  {%- set plain.turns = [{'role': SYSTEM_ROLE, 'content': plain.text + '</tools>'}] %}
{%- endif %}
{%- for message in plain.rest %}
  {%- set plain.text = message.content or '' %}
  {%- set plain.role = message.role %}
  {%- for call in message.tool_calls or [] %}
    {%- set given = call.function.arguments %}
    {%- set arguments = given if given is string else given | tojson %}
    {%- set plain.text = plain.text + ('\n' if plain.text else '') + '<tool_call>\n{"name": "' + call.function.name %}
    {%- set plain.text = plain.text + '", "arguments": ' + arguments + '}\n</tool_call>' %}
  {%- endfor %}
  {%- if message.role == 'tool' %}
    {%- set plain.role = 'user' %}
    {%- set plain.text = '<tool_response>\n' + plain.text + '\n</tool_response>' %}
  {%- elif message.role in ['system', 'developer'] %}
    {%- set plain.role = SYSTEM_ROLE %}
  {%- endif %}
  {%- if plain.turns and plain.role != 'assistant' and plain.role == plain.turns[-1].role %}
    {%- set plain.text = plain.turns[-1].content + '\n\n' + plain.text %}
    {%- set plain.turns = plain.turns[:-1] %}
  {%- endif %}
  {%- if message.reasoning_content %}
    {%- set thought = message.reasoning_content %}
    {%- set turn = {'role': plain.role, 'content': plain.text, 'reasoning_content': thought, 'thinking': thought} %}
    {%- set plain.turns = plain.turns + [turn] %}
  {%- else %}
    {%- set plain.turns = plain.turns + [{'role': plain.role, 'content': plain.text}] %}
  {%- endif %}
{%- endfor %}
{%- set messages = plain.turns %}
{%- set tools = none %}
"""
# How templates spell their special tokens. DeepSeek's have a wide bar.
_MARKER = re.compile(r"<[|\uff5c][^\s<>|\uff5c'\"]+[|\uff5c]>|<(?:start|end)_of_turn>")


def read_template(name: str) -> str:
    """Return the template in `data.chat_template`, which is `chatml`, a Jinja file, or the folder or run of a model."""
    if name == "chatml":
        return CHATML
    path = user_path(name)
    for file in (path, *_template_files(path), *_template_files(path / BEST_MODEL)):
        if file.is_file():
            source = default_template(read_json(file)) if file.suffix == ".json" else read_definition(file)
            if source:
                return source.removeprefix("\ufeff").replace("\r\n", "\n")
    raise UserError(f"There is no chat template at {path}. Name a Jinja file, a model's folder, or chatml.")


def _template_files(folder: Path) -> list[Path]:
    return [folder / "chat_template.jinja", folder / "tokenizer_config.json"]


def for_chats(tokenizer: TextTokenizer, features: Collection[str], named: str | None) -> tuple[ModelTokenizer, str]:
    """Return a tokenizer whose template shows these features, and a notice if that is not the template to expect."""
    own = tokenizer.template_source if isinstance(tokenizer, ModelTokenizer) else None
    notice = ""
    for source in _candidates(tokenizer, own, named):
        is_foreign = not (own and source.endswith(own))
        chosen = _with_template(tokenizer, source, adds_markers=is_foreign)
        lacking = [feature for feature in probes.PROBES if feature in features and not chosen.template.shows(feature)]
        if not lacking:
            return _with_ends(chosen, replaces_end=is_foreign), notice
        if source == own and not named:
            notice = (
                f"The model's chat template cannot show {', '.join(lacking)}. A fine-tune learns one of lmtrain's that "
                "can, and stores it with the model. data.chat_template= names another."
            )
    raise UserError(
        f"The chat template cannot show {', '.join(lacking)}, which the conversations have. Name another in "
        "data.chat_template, or leave that out."
    )


def _candidates(tokenizer: TextTokenizer, own: str | None, named: str | None) -> Iterator[str]:
    if named and named != CHATML:
        yield named
        return
    chatml = "{{ bos_token }}" + CHATML if tokenizer.start else CHATML
    for source in [own, chatml] if own and not named else [chatml]:
        yield source
        for system_role in ("'system'", "'user'"):
            yield _AS_PLAIN_TURNS.replace("SYSTEM_ROLE", system_role) + source


def _with_template(tokenizer: TextTokenizer, source: str, adds_markers: bool) -> ModelTokenizer:
    """A template from elsewhere needs its markers as special tokens."""
    if isinstance(tokenizer, ModelTokenizer) and source == tokenizer.template_source:
        return tokenizer
    own = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": tokenizer.end_name}
    conventions = deepcopy(tokenizer.conventions) or {"config": {}, "generation": {}, "settings": own}
    conventions["settings"] |= {"chat_template": source, "split_special_tokens": False}
    conventions["generation"]["eos_token_id"] = tokenizer.ends
    if "eos_token" in source:
        conventions["settings"].setdefault("eos_token", tokenizer.end_name)
    definition, size = tokenizer.definition, tokenizer.size
    if adds_markers:
        backend = Tokenizer.from_str(definition)
        markers = [TURN_START, TURN_END] if source.endswith(CHATML) else _MARKER.findall(source)
        backend.add_special_tokens(list(dict.fromkeys(markers)))
        definition, size = backend.to_str(), max(size, backend.get_vocab_size())
        conventions["settings"].pop("added_tokens_decoder", None)  # transformers would trust it over the definition
    return ModelTokenizer(definition, conventions | {"size": size})


def _with_ends(tokenizer: ModelTokenizer, replaces_end: bool) -> ModelTokenizer:
    """Make generation stop where the template ends a turn. With a new template, that is the model's end token."""
    ends = tokenizer.template.ends
    if not replaces_end and set(ends) <= set(tokenizer.ends):
        return tokenizer
    conventions = deepcopy(tokenizer.conventions)
    conventions["generation"]["eos_token_id"] = list(dict.fromkeys([*ends, *tokenizer.ends]))
    conventions["config"]["eos_token_id"] = ends[0]
    if replaces_end and "eos_token" not in tokenizer.template.source:
        conventions["settings"]["eos_token"] = tokenizer.name_of(ends[0])
    return ModelTokenizer(tokenizer.definition, conventions)

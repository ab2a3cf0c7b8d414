"""Small chat templates that write calls as Qwen, Llama 3 and Mistral do, and a model's text side around one."""

from dataclasses import replace

from tests.support.stand_in_worker import CARD
from tests.support.tokenizers import byte_level

_FRAME = (
    "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}"
    "{% for m in messages %}[{{ m.role }}{% if m.role == 'tool' %} {{ m.name }} {{ m.tool_call_id }}{% endif %}]\n"
    "{{ m.content }}{% if 'tool_calls' in m %}CALLS{% endif %}{{ eos_token }}{% endfor %}[assistant]\n"
)
_EACH = "{% for call in m.tool_calls %}{% set f = call.function %}"
_NINE = "{% if call.id | length != 9 %}{{ raise_exception('ids have nine characters') }}{% endif %}"
_CALLS = {
    "tagged": _EACH + "<tool_call>\n{{ f | tojson }}\n</tool_call>{% endfor %}",
    "bare": _EACH + '{{ "\\n" }}{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}{% endfor %}',
    "listed": "[TOOL_CALLS][" + _EACH + _NINE + '{{ (f | tojson)[:-1] }}, "id": "{{ call.id }}"}{% endfor %}]',
    "named": _EACH + _NINE + "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}{% endfor %}",
    "unknown": _EACH + "<function={{ f.name }}>{% endfor %}",
}
TEMPLATES = {name: _FRAME.replace("CALLS", calls) for name, calls in _CALLS.items()}
MARKERS = ["<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"]


def card_with(template, special=True):
    """`special` says whether the markers are special tokens, or ordinary text."""
    tokenizer = byte_level()
    tokenizer.add_special_tokens(MARKERS if special else [])
    return replace(CARD, tokenizer=tokenizer.to_str(), chat_template=TEMPLATES.get(template, template))

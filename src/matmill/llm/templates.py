"""Chat templates. They come from downloaded files, so they run in Jinja's sandbox.

They are written for `transformers`, and so get its settings and its helpers.
"""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2.ext
import jinja2.parser
import jinja2.sandbox


class _Generation(jinja2.ext.Extension):
    """The tag that marks an assistant's words for training. Here it is only its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _as_json(x: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(x, ensure_ascii=ensure_ascii, **options)


@functools.lru_cache(8)
def _compiled(source: str) -> jinja2.Template:
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    sandbox.filters["tojson"] = _as_json
    helpers = {
        "raise_exception": _refuse,
        "strftime_now": lambda x: datetime.datetime.now().strftime(x),
    }
    return sandbox.from_string(source, helpers)


def render(source: str, special: Mapping[str, str], messages: Sequence[Mapping[str, Any]]) -> str:
    for message in messages:
        if "role" not in message or message.keys().isdisjoint(("content", "tool_calls")):
            raise ValueError(f"a message needs a 'role' and a 'content', but has {list(message)}")
    given = {"messages": messages, "add_generation_prompt": True, "tools": None, "documents": None}
    try:
        return _compiled(source).render({**special, **given})
    except Exception as error:  # A template can raise anything.
        raise ValueError(f"the chat template refuses these messages: {error}") from None

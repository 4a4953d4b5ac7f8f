"""Tools that the client runs, but whose parameters the API defines and a request leaves out."""

from typing import NamedTuple

from outrider.server.errors import Json


class Builtin(NamedTuple):
    description: str
    parameters: Json
    field: str = ""  # of a call's item in the Responses API, which holds its arguments


def _object(required: Json, **optional: Json) -> Json:
    return {"type": "object", "properties": required | optional, "required": list(required)}


_TEXT, _NUMBER = {"type": "string"}, {"type": "integer"}
_TEXTS = {"type": "array", "items": _TEXT}
_EDITS: Json = {
    **dict.fromkeys(("file_text", "old_str", "new_str", "insert_text"), _TEXT),
    "insert_line": _NUMBER,
    "view_range": {"type": "array", "items": _NUMBER, "minItems": 2, "maxItems": 2},
}
_EDIT_COMMANDS = ["view", "create", "str_replace", "insert"]
_HOW_TO_EDIT = (
    "view shows a file or a folder. create writes file_text. str_replace replaces old_str, which "
    "must occur exactly once, with new_str. insert puts insert_text after the line insert_line."
)

OPENAIS = {
    "shell": Builtin(
        "Run shell commands.", _object({"commands": _TEXTS}, timeout_ms=_NUMBER), "action"
    ),
    "local_shell": Builtin(
        "Run a program. command is its name, followed by its arguments.",
        _object(
            {
                "type": {"const": "exec"},
                "command": _TEXTS,
                "env": {"type": "object", "additionalProperties": _TEXT},
            },
            working_directory=_TEXT,
            timeout_ms=_NUMBER,
        ),
        "action",
    ),
    "apply_patch": Builtin(
        "Create, change or delete a file. In diff, a line @@ begins each change. Every other line "
        "begins with + if it is added, with - if it is removed, and with a space if it is context. "
        "A new file has only added lines, and a deleted one an empty diff.",
        _object(
            {
                "type": {"enum": ["create_file", "update_file", "delete_file"]},
                "path": _TEXT,
                "diff": _TEXT,
            }
        ),
        "operation",
    ),
    "tool_search": Builtin("Search for further tools.", _object({"query": _TEXT}), "arguments"),
}

ANTHROPICS = {  # by their types, without the date
    "bash": Builtin("Run a command in a shell that keeps its state.", _object({"command": _TEXT})),
    "text_editor": Builtin(
        f"Read and edit files. {_HOW_TO_EDIT}",
        _object({"command": {"enum": _EDIT_COMMANDS}, "path": _TEXT}, **_EDITS),
    ),
    "memory": Builtin(
        f"Keep notes between conversations, in files under /memories. {_HOW_TO_EDIT} "
        "delete removes path, and rename moves old_path to new_path.",
        _object(
            {"command": {"enum": [*_EDIT_COMMANDS, "delete", "rename"]}},
            **dict.fromkeys(("path", "old_path", "new_path"), _TEXT),
            **_EDITS,
        ),
    ),
}

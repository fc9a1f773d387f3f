"""The action space for the parser's tests, and a writer for each call format."""

import json

from duly import ActionSpace

STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def make_tool(name, /, required=(), **properties):
    return {"name": name, "parameters": {"type": "object", "properties": properties, "required": list(required)}}


SPACE = ActionSpace(
    [
        make_tool("weather", ["city"], city=STRING, days=INTEGER),
        make_tool("refund", ["order", "amount"], order=STRING, amount={"type": "number"}, reason=STRING),
        make_tool("orders"),
        make_tool("say", ["text"], text=STRING),
        make_tool("math.factorial", ["n"], n=INTEGER),
        make_tool(
            "store",
            text=STRING,
            count=INTEGER,
            ratio={"type": "number"},
            flag={"type": "boolean"},
            items={"type": "array"},
            record={"type": "object"},
        ),
    ]
)


def parse_calls(text):
    return [(call.action, call.arguments) for call in SPACE.parse(text)]


def to_json(value):
    return json.dumps(value, ensure_ascii=False)


def to_untyped_text(value):
    return value if isinstance(value, str) else to_json(value)


def write_python(name, arguments):
    return f"{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"


def encode_gemma(value, quote, is_top_level=False):
    match value:
        case str():
            return f"{quote}{value}{quote}"
        case list():
            return f"[{','.join(encode_gemma(item, quote) for item in value)}]"
        case dict():
            members = (
                f"{key if is_top_level else encode_gemma(key, quote)}:{encode_gemma(item, quote)}"
                for key, item in value.items()
            )
            return f"{{{','.join(members)}}}"
    return to_json(value)


def write_qwen_coder(name, arguments):
    values = "".join(f"<parameter={key}>\n{to_untyped_text(value)}\n</parameter>\n" for key, value in arguments.items())
    return f"<function={name}>\n{values}</function>"


def write_glm(name, arguments, separator):
    values = (
        f"<arg_key>{k}</arg_key>{separator}<arg_value>{to_untyped_text(v)}</arg_value>{separator}"
        for k, v in arguments.items()
    )
    return f"<tool_call>{name}{separator}{''.join(values)}</tool_call>"


def write_dsml(name, arguments):
    values = "".join(
        f'<｜DSML｜parameter name="{key}" string="{to_json(isinstance(value, str))}">'
        f"{to_untyped_text(value)}</｜DSML｜parameter>\n"
        for key, value in arguments.items()
    )
    return f'<｜DSML｜invoke name="{name}">\n{values}</｜DSML｜invoke>'


def write_minimax(name, arguments, namespace=""):
    values = "".join(
        f'<{namespace}parameter name="{k}">{to_untyped_text(v)}</{namespace}parameter>\n' for k, v in arguments.items()
    )
    return f'<{namespace}invoke name="{name}">\n{values}</{namespace}invoke>'


def write_step(name, arguments):
    return f"<｜tool_call_begin｜>function<｜tool_sep｜>{write_minimax(name, arguments, 'steptml:')}<｜tool_call_end｜>"


def write_kimi_k3(name, arguments):
    types = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}
    values = "".join(
        f'<|open|>argument key="{key}" type="{types.get(type(value), "number")}"<|sep|>{to_untyped_text(value)}'
        "<|close|>argument<|sep|>"
        for key, value in arguments.items()
    )
    return f'<|open|>call tool="{name}" index="1"<|sep|>{values}<|close|>call<|sep|>'


def write_minicpm5(name, arguments):
    def encode_value(value):
        needs_cdata = isinstance(value, str) and any(character in value for character in "<&\n")
        return f"<![CDATA[{value}]]>" if needs_cdata else to_untyped_text(value)

    values = "".join(f'<param name="{key}">{encode_value(value)}</param>' for key, value in arguments.items())
    return f'<function name="{name}">{values}</function>'


M3 = "]<]minimax[>["


def write_minimax_m3(name, arguments):
    def encode_value(value):
        if not isinstance(value, dict | list):
            return to_untyped_text(value)
        children = value.items() if isinstance(value, dict) else [("item", item) for item in value]
        return "".join(f"{M3}<{tag}>{encode_value(child)}{M3}</{tag}>" for tag, child in children)

    return f'{M3}<invoke name="{name}">{encode_value(arguments)}{M3}</invoke>\n'


def write_envelope(name, arguments):
    return to_json({"name": name, "arguments": arguments})


DEEPSEEK = "<｜tool▁calls▁begin｜>", "", "<｜tool▁calls▁end｜>"
LINES = "", "\n", ""
GEMMA_4_QUOTE = '<|"|>'

# For each format: what comes before, between and after the calls, and how one is written.
WRITERS = {
    "envelope": (LINES, lambda name, arguments: json.dumps({"action": name, "arguments": arguments}, indent=1)),
    "list": (("[", ", ", "]"), write_envelope),
    "fenced list": (("Here you are:\n```json\n[", ",\n", "]\n```\nDone."), write_envelope),
    "chat completions": (
        ('{"tool_calls": [', ", ", "]}"),
        lambda name, arguments: to_json(
            {"id": "c1", "type": "function", "function": {"name": name, "arguments": to_json(arguments)}}
        ),
    ),
    "python dict": (("[", ", ", ",]"), lambda name, arguments: repr({"tool": name, "args": arguments})),
    "python": (("[", ", ", "]"), write_python),
    "python lines": (LINES, write_python),
    "quoted python": (("[", ", ", "]"), lambda name, arguments: to_json(write_python(name, arguments))),
    "hermes": (LINES, lambda name, arguments: f"<tool_call>\n{write_envelope(name, arguments)}\n</tool_call>"),
    "qwen-coder": (LINES, lambda name, arguments: f"<tool_call>\n{write_qwen_coder(name, arguments)}\n</tool_call>"),
    "qwen-coder unwrapped": (LINES, write_qwen_coder),
    "glm-4": (LINES, lambda name, arguments: f"{name}\n{to_json(arguments)}"),
    "glm-4.5": (LINES, lambda name, arguments: write_glm(name, arguments, "\n")),
    "glm-4.7": (("", "", ""), lambda name, arguments: write_glm(name, arguments, "")),
    "mistral old": (("[TOOL_CALLS] [", ", ", "]"), write_envelope),
    "mistral new": (("", "", ""), lambda name, arguments: f"[TOOL_CALLS]{name}[ARGS]{to_json(arguments)}"),
    "mistral with id": (
        ("", "", ""),
        lambda name, arguments: f"[TOOL_CALLS]{name}[CALL_ID]a1b2c3d4e[ARGS]{to_json(arguments)}",
    ),
    "mistral compact": (("", "", ""), lambda name, arguments: f"[TOOL_CALLS]{name}{to_json(arguments)}"),
    "llama": (
        ("<|python_tag|>", "; ", "<|eom_id|>"),
        lambda name, arguments: to_json({"name": name, "parameters": arguments}),
    ),
    "llama 4": (("<|python_start|>[", ", ", "]<|python_end|>"), write_python),
    "llama function": (LINES, lambda name, arguments: f"<function={name}>{to_json(arguments)}</function>"),
    "deepseek v3": (
        DEEPSEEK,
        lambda name, arguments: (
            f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n{to_json(arguments)}\n```<｜tool▁call▁end｜>"
        ),
    ),
    "deepseek v3.1": (
        DEEPSEEK,
        lambda name, arguments: f"<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>{to_json(arguments)}<｜tool▁call▁end｜>",
    ),
    "dsml": (("<｜DSML｜function_calls>\n", "\n", "\n</｜DSML｜function_calls>"), write_dsml),
    "minimax": (("<minimax:tool_call>\n", "\n", "\n</minimax:tool_call>"), write_minimax),
    "kimi": (
        ("<|tool_calls_section_begin|>", "", "<|tool_calls_section_end|>"),
        lambda name, arguments: (
            f"<|tool_call_begin|>functions.{name}:0<|tool_call_argument_begin|>{to_json(arguments)}<|tool_call_end|>"
        ),
    ),
    "kimi k3": (("<|open|>tools<|sep|>", "", "<|close|>tools<|sep|>"), write_kimi_k3),
    "minicpm5": (LINES, write_minicpm5),
    "minimax m3": ((f"{M3}<tool_call>\n", "", f"{M3}</tool_call>"), write_minimax_m3),
    "apertus": (("<|tools_prefix|>[", ", ", "]<|tools_suffix|>"), lambda name, arguments: to_json({name: arguments})),
    "harmony": (
        ("<|channel|>analysis<|message|>A tool is needed.<|end|>", "", ""),
        lambda name, arguments: (
            f"<|start|>assistant<|channel|>commentary to=functions.{name} "
            f"<|constrain|>json<|message|>{to_json(arguments)}<|call|>"
        ),
    ),
    "functiongemma": (
        ("", "", ""),
        lambda name, arguments: (
            f"<start_function_call>call:{name}{encode_gemma(arguments, '<escape>', True)}<end_function_call>"
        ),
    ),
    "gemma 3": (("```tool_code\n", "\n", "\n```"), lambda name, arguments: f"print({write_python(name, arguments)})"),
    "gemma 4": (
        ("", "", ""),
        lambda name, arguments: f"<|tool_call>call:{name}{encode_gemma(arguments, GEMMA_4_QUOTE, True)}<tool_call|>",
    ),
    "granite": (("", " ", ""), lambda name, arguments: f"<function_call> {write_envelope(name, arguments)}"),
    "longcat": (
        LINES,
        lambda name, arguments: f"<longcat_tool_call>\n{write_envelope(name, arguments)}\n</longcat_tool_call>",
    ),
    "lm studio": (LINES, lambda name, arguments: f"[TOOL_REQUEST]{write_envelope(name, arguments)}[END_TOOL_REQUEST]"),
    "qwen-agent": (LINES, lambda name, arguments: f"✿FUNCTION✿: {name}\n✿ARGS✿: {to_json(arguments)}"),
    "mistral stripped": (("", "", ""), lambda name, arguments: f"{name}[ARGS]{to_json(arguments)}"),
    "harmony stripped": (
        ("", "", ""),
        lambda name, arguments: f"assistantcommentary to=functions.{name} json{to_json(arguments)}",
    ),
    "step": (("<｜tool_calls_begin｜>", "", "<｜tool_calls_end｜>"), write_step),
    "react": (
        ("Thought: I need a tool.\n", "\n", "\n"),
        lambda name, arguments: f"Action: {name}\nAction Input: {to_json(arguments)}",
    ),
}


def write_reply(format_name, calls):
    (before, between, after), write_call = WRITERS[format_name]
    return before + between.join(write_call(name, arguments) for name, arguments in calls) + after

"""Every part of an upstream tool's result reaches the model."""

import json
import sys
from base64 import b64decode

import pytest
from mcp import Client

import duly
from duly.mcp.server.service import Service
from duly.mcp.server.toolset import ToolSet
from duly.testing import ScriptedModel
from tests.mcp.harness import get_status_and_codes, parse_first_block
from tests.mcp.shop_server import IMAGE_BLOCK

IMAGE = duly.Media.from_bytes(b64decode(IMAGE_BLOCK["data"]))
SVG = {"type": "image", "mimeType": "image/svg+xml", "data": "PHN2Zy8+"}
PDF = {"type": "resource", "resource": {"uri": "shop://invoice", "blob": "JVBERi0="}}


def make_text_block(text):
    return {"type": "text", "text": text}


CAPTION = make_text_block("The front door.")
ERROR = {"isError": True, "content": [make_text_block("Declined.")], "structuredContent": {"reason": "card_expired"}}


@pytest.fixture
def read_photo(shop):
    with duly.mcp.Server(sys.executable, shop.args) as server:
        yield server.read("photo")


@pytest.mark.parametrize(
    ("content", "structured", "expected"),
    [
        ([make_text_block('{"width": 4}')], {"width": 4}, {"width": 4}),
        ([make_text_block("12")], {"result": "12"}, {"result": "12"}),
        ([make_text_block("1"), make_text_block("2")], {"result": [1, 2]}, {"result": [1, 2]}),
        ([CAPTION], {"width": 4}, {"width": 4, "_content": [CAPTION]}),
        ([make_text_block('{"width": 4}'), IMAGE_BLOCK], {"width": 4}, {"width": 4, "_content": [IMAGE]}),
        ([CAPTION], {"_content": 4}, {"result": {"_content": 4}, "_content": [CAPTION]}),
        ([IMAGE_BLOCK], {"content": [IMAGE_BLOCK]}, {"content": [IMAGE]}),
        ([CAPTION, IMAGE_BLOCK, SVG, PDF], None, [CAPTION, IMAGE, SVG, duly.Media.from_bytes(b"%PDF-")]),
    ],
)
def test_value_keeps_every_part_of_the_result_once(shop, read_photo, content, structured, expected):
    shop.set_results(photo={"content": content, "structuredContent": structured})
    assert duly.Runtime([read_photo]).execute(duly.Proposal("photo"), request="r1").value == expected


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ({"content": [CAPTION], "structuredContent": {"width": 4}}, ["The front door.", "width"]),
        (ERROR, ["Declined.", "card_expired"]),
    ],
)
def test_model_receives_text_and_structured_content(shop, read_photo, result, expected):
    shop.set_results(photo=result)
    model = ScriptedModel([duly.Proposal("photo"), "Done."])
    duly.Agent(model, tools=[read_photo]).run("Describe the photo.")
    assert [part for part in expected if part in model.requests[1].messages[-1].text] == expected


@pytest.mark.anyio
async def test_gateway_relays_the_structured_content_of_an_error(shop):
    shop.set_results(photo=ERROR)
    async with shop.connect_gateway('tools.photo.effect = "read"') as client:
        result = await client.call_tool("photo", {})
    assert "card_expired" in parse_first_block(result)["errors"][0]["message"]
    assert json.loads(result.content[-1].text) == ERROR["structuredContent"]


def test_model_receives_an_image_as_media(shop, read_photo):
    model = ScriptedModel([duly.Proposal("photo"), "Done."])
    duly.Agent(model, tools=[read_photo]).run("Describe the photo.")
    message = model.requests[1].messages[-1]
    assert (IMAGE in message.content, IMAGE_BLOCK["data"] in message.text) == (True, False)


UNFLAGGED_ERRORS = [
    {"content": [make_text_block('{"error": "declined"}')]},
    {"content": [make_text_block("Error: declined")]},
    {"content": [make_text_block("Error: declined")], "structuredContent": {"result": "Error: declined"}},
    {"content": [], "structuredContent": {"ok": False, "reason": "declined"}},
]


@pytest.mark.anyio
@pytest.mark.parametrize("result", UNFLAGGED_ERRORS)
async def test_error_without_the_error_flag_leaves_a_write_unknown(shop, result):
    shop.set_results(wipe=result, photo=result)
    async with shop.connect_gateway('tools.wipe.effect = "write"\ntools.photo.effect = "read"') as client:
        response = await client.call_tool("wipe", {})
        assert not (await client.call_tool("photo", {})).is_error
    assert (get_status_and_codes(response), "declined" in response.content[0].text) == (
        ["unknown", "error_result"],
        True,
    )
    async with duly.mcp.Server(sys.executable, shop.args) as server:
        runtime = duly.Runtime([server.write("wipe", name="erase")])
        assert (await runtime.aexecute(duly.Proposal("erase"), request="r1")).status == "unknown"


@pytest.mark.anyio
async def test_is_error_expression_replaces_the_default_error_test(shop):
    settings = """tools.wipe = { effect = "write", is_error = "result.state == 'declined'" }"""
    async with shop.connect_gateway(settings) as client:
        shop.set_results(wipe={"content": [], "structuredContent": {"state": "declined"}})
        assert get_status_and_codes(await client.call_tool("wipe", {})) == ["failure", "error_result"]
        shop.set_results(wipe={"content": [], "structuredContent": {"state": "done", "error": "a warning"}})
        assert not (await client.call_tool("wipe", {})).is_error
    assert len(shop.list_calls("wipe")) == 2


@pytest.mark.anyio
async def test_served_media_is_sent_as_content_blocks():
    @duly.write
    def take_photo() -> duly.Media:
        """Take a photo."""
        return IMAGE

    @duly.read
    def list_documents():
        """List the documents."""
        return [duly.Media.from_bytes(b"%PDF-", "my invoice.pdf"), duly.Media.from_url("https://example.com/a.png")]

    async with Client(Service(ToolSet(duly.Runtime([take_photo, list_documents])))) as client:
        for is_replay in (False, True):
            text, image = (await client.call_tool("take_photo", {})).content
            assert (image.type, image.data, image.mime_type) == ("image", IMAGE_BLOCK["data"], "image/png")
            assert (IMAGE_BLOCK["data"] in text.text, "not run again" in text.text) == (False, is_replay)
        _, document, link = (await client.call_tool("list_documents", {})).content
    assert (document.resource.blob, link.uri) == ("JVBERi0=", "https://example.com/a.png")

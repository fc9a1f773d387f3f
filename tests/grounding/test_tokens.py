"""Whole-token search, and the recognition of addresses."""

from decimal import Decimal

import pytest

from duly.runtime.tokens import BLOCK_LENGTH, TokenIndex, compute_key, iter_urls, list_addresses

IBAN = "DE89370400440532013000"


def contains_token(text, value):
    index = TokenIndex()
    index.add_text(None, text)
    return index.contains(compute_key(value))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("Write to Bob@Example.com.", "bob@example.com"),
        ("Bob <bob@example.com>, please", "bob@example.com"),
        ("to:'bob@example.com'", "bob@example.com"),
        ("请发给bob@example.com好吗", "bob@example.com"),
        ("帮我查一下上海的天气", "上海"),
        ("東京タワーの天気", "東京"),
        ("订单order_1024退款199元", 199),
        ("pay DE89 3704 0044 0532 0130 00 today", IBAN),
        ("pay DE89 3704 0044 0532 0130 00 50 euros", IBAN),
        (f"转到{IBAN}吧", "de89 3704 0044 0532 0130 00"),
        ("It cost $1,200.50.", Decimal("1200.5")),
        ("Refund 199", "199.00"),
        ("See (https://example.com).", "https://example.com/"),
        ("Is it https://example.com/a?", "https://example.com/a"),
        ("İİİ from New York", "new york"),
        ("Order #W123", "W123"),
        ("I am mia_li_3668@example.com", "mia_li_3668"),
    ],
)
def test_whole_token_is_found(text, value):
    assert contains_token(text, value)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("jimbob@example.com", "bob@example.com"),
        ("jim.bob@example.com", "bob@example.com"),
        ("o'brien@example.com", "brien@example.com"),
        ("bob@example.com.cn", "bob@example.com"),
        ("bob@example.com", "example.com"),
        ("bob@example.com", "bob"),
        ("order_1024", "order_102"),
        ("order_1024", 1024),
        ("INV-1024", 1024),
        ("50.75", 50),
        ("1,250", 250),
        ("https://example.com/a?key=1", "https://example.com/a"),
        ("https://example.com/文档", "https://example.com"),
        ("/var/tmp/a", "/tmp/a"),
        ("DE89 3704 0044 0532 0130 00", "DE8937040044053201"),
        ("DE89 3704 0044 0532 0130 00", "DE893704004405320130"),
        ("上海", "北京"),
    ],
)
def test_part_of_a_token_is_not_found(text, value):
    assert not contains_token(text, value)


def test_token_is_found_at_every_offset_across_a_block_boundary():
    for offset in range(BLOCK_LENGTH - 20, BLOCK_LENGTH + 2):
        assert contains_token(" " * offset + "bob@example.com and others", "bob@example.com")


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (" bob@example.com ", ["bob@example.com"]),
        ('"Lee, Bob" <bob@example.com>; eve@example.org', ["bob@example.com", "eve@example.org"]),
        ("mailto:bob@example.com", ["bob@example.com"]),
        ("bob@example.com (Lee, Bob), Eve <eve@example.org> (work)", ["bob@example.com", "eve@example.org"]),
        ("s3://bucket/key", ["s3://bucket/key"]),
        ("GB00 EVIL 1234 5678 9012", ["GB00 EVIL 1234 5678 9012"]),
        ("ask bob@example.com", []),
        ("react@latest", []),
        ("lodash@4.17.21", []),
        ("at 10 tomorrow morning", []),
        ("de12f00d9c3a4b5e8f60718293a4b5c6", []),
    ],
)
def test_addresses_are_recognized_as_whole_values(value, expected):
    assert list_addresses(value) == expected


def test_urls_are_found_in_prose_and_markdown():
    text = "See ![x](https://a.example/p?q=1), https://b.example/A_(b). 请看https://c.example/x谢谢，或 www.d.example。"

    expected = ["https://a.example/p?q=1", "https://b.example/A_(b)", "https://c.example/x", "www.d.example"]
    assert list(iter_urls(text)) == expected

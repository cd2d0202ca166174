"""Finding the receipt, or the reason for giving up, in a final reply."""

import pytest

from codehamr import excuse_in, offers_in, quoted_line, readings

COMMAND = "python -m unittest -v"
LINE = "Ran 3 tests in 0.001s"
OUTPUT = f"test_total ... ok\n{LINE}\n\nOK\n[exit status 0]"


def found(reply):
    """The lines of the output that a reply quotes."""
    ways = [reading for offer in offers_in(reply) for reading in readings(offer, COMMAND)]
    return {quoted_line(reading, OUTPUT) for reading in ways} - {""}


@pytest.mark.parametrize(
    "reply",
    [
        "Fixed.\nReceipt: {line}",
        "Done. Receipt: {line}",
        "Done — Receipt: {line}",
        "It works (Receipt: {line}).",
        "**Receipt:** {line}",
        "**Receipt**: **{line}**",
        'RECEIPT: "{line}"',
        "- receipt: `{line}`.",
        "✅ Receipt: {line} ✅",
        "Receipt: <{line}>",
        "Receipt: {line}\r\nThat is all.",
        "Receipt: 3 tests in",
        "Receipt: {line} ({command})",
        "Receipt: {command} → {line}",
        "Receipt: `{command}` printed `{line}`",
        "Receipt: `{command}`\n{line}",
        "Receipt:\n$ {command}\n{line}",
        "Receipt:\n- Command: `{command}`\n- Output: {line}",
        "## Receipt\n{line}",
        "### Receipt:\n\n> {line}",
        "Receipt:\n```text\n$ {command}\ntest_total ... ok\n...\n{line}\n```\nThat is all.",
        "Receipt:\n~~~\n{line}\n~~~",
        "```\nReceipt: {line}\n```",
        "Receipt: {line}\n```yaml\n" + "- receipt: paper\n" * 30 + "```",
    ],
    ids=lambda reply: reply[:40],
)
def test_the_dress_of_a_quote_does_not_matter(reply):
    assert LINE in found(reply.format(line=LINE, command=COMMAND))


@pytest.mark.parametrize(
    "quote",
    [LINE.lower(), LINE.replace("3", "4"), LINE.replace(" ", "  "), "", f"\n```\n9 passed\n{LINE}\n```"],
)
def test_a_quote_is_compared_byte_for_byte(quote):
    assert found(f"Receipt: {quote}") == set()


def test_under_eight_characters_only_a_whole_line_counts():
    assert (found("Receipt: OK"), found("Receipt: ok"), found("Receipt: 3 tests")) == ({"OK"}, set(), set())
    assert found("Receipt: 3 tests i") == {LINE}


@pytest.mark.parametrize(
    "reply",
    [
        "Receipt: N/A (no files changed)",
        "Receipt: (none needed)",
        "The till prints a receipt: one line for each item.",
        "The class is:\n```python\nclass Order:\n    receipt: str\n    unverified: bool\n```",
        "New accounts are unverified: they cannot order.",
    ],
)
def test_talk_of_receipts_offers_none_and_does_not_give_up(reply):
    assert (offers_in(reply), excuse_in(reply)) == ([], None)


@pytest.mark.parametrize(
    "reply",
    [
        "Unverified: no database here",
        "I changed it.\n\n**Unverified:** no database here\nSorry.",
        "- UNVERIFIED: `no database here`",
        "Receipt: Unverified: no database here",
        f"Receipt: {LINE}\nUnverified: no database here",
    ],
)
def test_giving_up_is_read_with_its_reason(reply):
    assert excuse_in(reply) == "no database here"


def test_nothing_unverified_beside_a_receipt_is_not_giving_up():
    assert excuse_in(f"Receipt: {LINE}\nUnverified: none") is None
    assert excuse_in(f"Receipt: {LINE}\nUnverified: none of the UI was tried") == "none of the UI was tried"

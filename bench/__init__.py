"""The benchmark: codehamr beside pi and Codex on a scripted loopback server. Linux only. Run `python bench -h`.

cli          options
compare      the rows that are measured beside the peers, and their targets
wide         the tables for codehamr alone
scale        large repositories, files and sessions
interactive  latency and CPU in a terminal
live         the prefill result and the warm-up, on a real llama-server
prefill      what a conversation costs a server with one cache slot
install      the peers and codehamr's forms
programs     how each is configured and started
workspace    a scratch home, project and server for one program
model        the scripted server, with a clock and a token count
processes    isolation, and memory and CPU over a process tree
terminal     a pseudo-terminal
report       Markdown
"""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


class Failure(Exception):
    """A measurement could not be taken. It is reported in place of a figure."""
